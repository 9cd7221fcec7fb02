"""The `operator` decorator, which stands between PyTorch and every tensor function without importing PyTorch.

The library sees only addresses, sizes and strides, so the decorator routes each call in one of three ways:

    plain tensors, no tracer or autograd    straight to the function
    under torch.compile or torch.export     to `operators.dispatch`, which calls the registered operator
    anything else                           to `operators.call_eagerly`, which handles autograd, subclasses and modes

`gemmsmith.operators` is a higher layer, which the wrappers reach only through the hook in `compiler`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gemmsmith._torch import compiler  # noqa: F401 (the wrappers use it)
from gemmsmith._torch.declaration import DECLARED, ON_DECLARE, ArgumentSpec, Declaration
from gemmsmith._torch.wrapper_source import wrapper_source

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _EagerOnFirstUse:
    """Stands for the module `eager`, which imports PyTorch, until a wrapper first needs it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as when a tool inspects this module
            raise AttributeError(name)
        from gemmsmith._torch import eager

        globals()["_eager"] = eager
        return getattr(eager, name)


_eager = _EagerOnFirstUse()  # the wrappers run with this module's globals


def operator(
    *,
    writes: str = "",
    fake: Callable[..., Any] | None = None,
    learns: str = "",
    public_name: str = "",
    direct: bool = False,
    is_constant: Callable[[dict[str, Any]], bool] | None = None,
    is_composite: bool = False,
) -> Callable[[_Function], _Function]:
    """Makes a function of plain tensors behave as one of PyTorch's, and declares `torch.ops.gemmsmith.NAME`.

    The operator's schema follows from the function's annotations: `gemmsmith.operators` lists those that it knows.
    A backward pass through the function is refused, unless `_ops.gradients` has a rule for it.

    Args:
        writes: The names of the arguments that the function writes into, separated by spaces.
        fake: For a function that returns tensors. It gets every argument by name, and returns empty tensors with the
            results' shapes, strides and dtypes. Sizes may be symbolic, and there is no data to hand to the library.
            A function in plain PyTorch needs none.
        learns: The pairs in which an `nn.Parameter` expects a gradient. In any other pair it is a frozen weight.
        public_name: The function that users call, if this one is a part of it.
        direct: The function only hands its tensors to one call of the library. The wrapper then leaves their addresses
            for the library to check, which is quicker, and takes the slow path if the library refuses one.
        is_constant: Gets every argument by name, and says whether autograd should treat the results as constants.
        is_composite: The function consists of PyTorch operations, which autograd can differentiate by itself.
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
        DECLARED[name] = Declaration(
            name, function, names, parameters, is_plain, fake, public_name or name, is_constant, is_composite
        )
        for register in ON_DECLARE:
            register(name)
        return cast(_Function, functools.update_wrapper(wrapper, function))

    return declare
