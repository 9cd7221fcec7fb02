"""What a function's annotations say of its arguments, and the error for one that is something else."""

import inspect
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gemmsmith._ffi.arguments import check_integer, check_integers, check_number, check_tensor, check_torch_tensor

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
        """What stands in each place for a tensor, with its name in messages."""
        if self.takes_pair and isinstance(value, (tuple, list)):
            return [(f"{self.name}'s scales" if place else self.name, item) for place, item in enumerate(value)]
        return [(self.name, value)]


def name_wrong_argument(call: str, parameters: list[ArgumentSpec], values: Sequence[Any]) -> None:
    """Raises if an argument is of the wrong type. It is slow, and meant to explain a call that has failed."""
    try:
        for parameter, value in zip(parameters, values, strict=True):
            if value is not None or not parameter.is_optional:
                _check(call, parameter, value)
    except (RuntimeError, TypeError) as error:
        raise error from None  # tvm-ffi's own message would only confuse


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
