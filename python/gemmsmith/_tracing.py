"""The `operator` decorator, which makes a function visible to torch.compile without importing PyTorch."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from gemmsmith import _compiler

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Declaration(NamedTuple):
    function: Callable[..., Any]
    writes: tuple[str, ...]
    fake: Callable[..., Any] | None


DECLARED: dict[str, Declaration] = {}


def operator(*, writes: str = "", fake: Callable[..., Any] | None = None) -> Callable[[_Function], _Function]:
    """Has compiled code call the function as `torch.ops.gemmsmith.NAME`. Eager calls do not meet the dispatcher.

    The operator's schema follows from the function's annotations: `gemmsmith.operators` lists those that it knows.

    Args:
        writes: The names of the arguments that the function writes into, separated by spaces.
        fake: For a function that returns tensors. It gets every argument by name, and returns empty tensors with the
            results' shapes, strides and dtypes. Sizes may be symbolic, and there is no data to hand to the library.
            A function in plain PyTorch needs none.
    """

    def declare(function: _Function) -> _Function:
        name = function.__name__.lstrip("_")
        DECLARED[name] = Declaration(function, tuple(writes.split()), fake)
        if registered := sys.modules.get("gemmsmith.operators"):
            registered.register(name)

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if _compiler.is_compiling():
                from gemmsmith.operators import dispatch

                return dispatch(name, arguments, keywords)
            return function(*arguments, **keywords)

        # The compiler keeps only a few graphs for each code object, so each function needs its own.
        wrapper: Any = call
        wrapper.__code__ = wrapper.__code__.replace(co_name=name)
        return cast(_Function, call)

    return declare
