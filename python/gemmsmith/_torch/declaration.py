"""The record of each tensor function: what its annotations say of its arguments, and the error for a wrong one."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gemmsmith._ffi.arguments import (
    check_integer,
    check_integers,
    check_number,
    check_tensor,
    check_torch_tensor,
    wrong_type,
)

_LENGTHS = {"recipe": 3, "recipe_a": 2, "recipe_b": 2, "head_splits": 3}
_TAKES_EITHER_RECIPE = "transform_sf_into_required_layout"


class ArgumentSpec(NamedTuple):
    """One parameter. Its annotation is read as text, since it may name PyTorch, which is not imported yet."""

    name: str
    annotation: str
    takes_tensor: bool
    takes_pair: bool
    is_optional: bool
    is_written: bool
    learns: bool

    @classmethod
    def of(cls, parameter: inspect.Parameter, *, is_written: bool, learns: bool) -> "ArgumentSpec":
        hint = parameter.annotation
        text = hint if isinstance(hint, str) else inspect.formatannotation(hint)
        outer = re.sub(r"(Sequence|tuple)\[[^]]*Tensor[^]]*\]", "Pair", text)
        is_optional = "None" in outer or "Optional" in outer
        takes_pair = "Pair" in outer
        return cls(
            parameter.name, text, "Tensor" in outer, takes_pair, is_optional, is_written, learns or not takes_pair
        )

    def items(self, value: Any) -> list[tuple[str, Any]]:
        """The tensors of this argument (two for a pair), each with its name in errors."""
        if self.takes_pair and isinstance(value, (tuple, list)):
            return [(f"{self.name}'s scales" if place else self.name, item) for place, item in enumerate(value)]
        return [(self.name, value)]


class Declaration(NamedTuple):
    """A function that `operator` has decorated. Wherever `values` go with it, they are a call's arguments in order."""

    name: str
    function: Callable[..., Any]
    names: tuple[str, ...]
    parameters: list[ArgumentSpec]
    is_plain: Callable[..., bool]  # whether these arguments may go straight to the function
    fake: Callable[..., Any] | None
    public_name: str
    is_constant: Callable[[dict[str, Any]], bool] | None
    is_composite: bool

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))

    def call_name(self, values: Sequence[Any]) -> str:
        """Its name in errors. A function that serves several public ones gets that name as its argument `call`."""
        return str(self.named(values).get("call", self.public_name))

    def explain(self, error: Exception, values: Sequence[Any]) -> None:
        """Raises a clearer error if a wrongly typed argument caused this one. Good calls never pay for type checks."""
        call = self.call_name(values)
        if str(error).startswith(f"{call}: "):
            return  # it is one of our own already
        try:
            for parameter, value in zip(self.parameters, values, strict=True):
                if value is not None or not parameter.is_optional:
                    _check(call, parameter, value)
        except (RuntimeError, TypeError) as clearer:
            raise clearer from None  # tvm-ffi's own message would only confuse


DECLARED: dict[str, Declaration] = {}
ON_DECLARE: list[Callable[[str], None]] = []  # called with the name of each function that is declared later


def _check(call: str, parameter: ArgumentSpec, value: Any) -> None:
    name, annotation = parameter.name, parameter.annotation
    if parameter.takes_tensor or parameter.takes_pair:
        for label, item in parameter.items(value):
            if item is None and label != name and (parameter.takes_tensor or "None]" in annotation):
                continue  # an operand that may have no scales
            if "torch.Tensor" in annotation:
                check_torch_tensor(call, label, item)
            check_tensor(call, label, item)
    elif "[int]" in annotation:
        check_integers(call, name, value, None if call == _TAKES_EITHER_RECIPE else _LENGTHS.get(name))
    elif annotation.startswith("int"):
        check_integer(call, name, value)
    elif annotation.startswith("float"):
        check_number(call, name, value)
    elif annotation.startswith("str") and not isinstance(value, str):
        raise wrong_type(call, name, value, "a string")
