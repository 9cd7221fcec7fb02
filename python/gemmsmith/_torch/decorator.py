"""The `operator` decorator, which stands between PyTorch and every tensor function without importing PyTorch.

The library sees only addresses, sizes and strides. The decorator sends a call one of three ways:

    plain tensors, and nobody watching    straight to the function
    under torch.compile or torch.export   to its operator, in `operators`
    anything else                         to `_eager`, which brings in `_autograd` and the operator as needed
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from gemmsmith._torch import compiler  # noqa: F401 (the wrappers use it)
from gemmsmith._torch.declaration import ArgumentSpec, name_wrong_argument
from gemmsmith._torch.wrapper_source import wrapper_source

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Declaration(NamedTuple):
    """A decorated function. The `values` that go with it have one item for each of its parameters."""

    name: str
    function: Callable[..., Any]
    names: tuple[str, ...]
    parameters: list[ArgumentSpec]
    is_plain: Callable[..., bool]  # takes the values: whether they may go straight to the function
    fake: Callable[..., Any] | None
    public_name: str

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))

    def call_name(self, values: Sequence[Any]) -> str:
        """What messages call it. A function that serves several public ones is told, as `call`."""
        return str(self.named(values).get("call", self.public_name))

    def explain(self, error: Exception, values: Sequence[Any]) -> None:
        """Replaces an error that is not ours, if an argument is of the wrong type. A good call is never looked at."""
        call = self.call_name(values)
        if not str(error).startswith(f"{call}: "):
            name_wrong_argument(call, self.parameters, values)


class _EagerOnFirstUse:
    """Stands for the module `_eager`, which imports PyTorch, until a wrapper first needs it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as when a tool inspects this module
            raise AttributeError(name)
        globals()["_eager"] = module = importlib.import_module("gemmsmith._torch.eager")
        return getattr(module, name)


# The wrappers' globals are this module's.
_eager = _EagerOnFirstUse()
DECLARED: dict[str, Declaration] = {}


def operator(
    *,
    writes: str = "",
    fake: Callable[..., Any] | None = None,
    learns: str = "",
    public_name: str = "",
    direct: bool = False,
) -> Callable[[_Function], _Function]:
    """Makes a function of plain tensors behave as one of PyTorch's, and declares `torch.ops.gemmsmith.NAME`.

    The operator's schema follows from the function's annotations: `gemmsmith.operators` lists those that it knows.
    A backward pass through the function is refused, unless `_autograd` has a rule for it.

    Args:
        writes: The names of the arguments that the function writes into, separated by spaces.
        fake: For a function that returns tensors. It gets every argument by name, and returns empty tensors with the
            results' shapes, strides and dtypes. Sizes may be symbolic, and there is no data to hand to the library.
            A function in plain PyTorch needs none.
        learns: The pairs in which an `nn.Parameter` expects a gradient. In any other pair it is a frozen weight.
        public_name: The function that users call, if this one is a part of it.
        direct: The function only hands its tensors to one call of the library. The wrapper then leaves their addresses
            for the library to check, which is quicker, and takes the long way if that refuses one.
    """

    def declare(function: _Function) -> _Function:
        name = function.__name__.lstrip("_")
        signature = inspect.signature(function)
        parameters = [
            ArgumentSpec.of(parameter, is_written=key in writes.split(), learns=key in learns.split())
            for key, parameter in signature.parameters.items()
        ]
        made: dict[str, Any] = {}
        source = wrapper_source(name, signature, parameters, direct=direct)
        exec(compile(source, f"<wrapper of {name}>", "exec"), globals(), made)
        wrapper, is_plain = made["make"](function)
        wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__

        names = tuple(signature.parameters)
        DECLARED[name] = Declaration(name, function, names, parameters, is_plain, fake, public_name or name)
        if register := getattr(sys.modules.get("gemmsmith.operators"), "register", None):
            register(name)
        return cast(_Function, functools.update_wrapper(wrapper, function))

    return declare
