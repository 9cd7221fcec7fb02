"""What the GEMM functions share: how they are declared, and how their operands reach the library."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Concatenate, ParamSpec, TypeAlias, cast

from gemmsmith._ffi.arguments import split_pair, to_flag, wrong_type
from gemmsmith._torch.decorator import operator

_Parameters = ParamSpec("_Parameters")

Operands: TypeAlias = tuple[Any, Any, Any, Any, Any, Any, Any]
"""a, its scales, b, its scales, recipe, recipe_a and recipe_b: the first arguments of every export."""

USUAL_DIMS = ("nk", "mn")
"""The values of `compiled_dims` that a warm call accepts without a further function call."""


def gemm_operator(body: Callable[Concatenate[str, _Parameters], None]) -> Callable[_Parameters, None]:
    """Declares a GEMM that writes `d`. The first parameter of `body` is not public: it gets the function's name."""
    return _declare(body, body.__name__, body.__doc__, {})


def in_layout(
    gemm: Callable[_Parameters, None], name: str, doc: str, **defaults: object
) -> Callable[_Parameters, None]:
    """Declares another layout of a `gemm_operator`: the same signature and body, calling the export `name`."""
    return _declare(cast(MethodType, inspect.unwrap(gemm)).__func__, name, doc, defaults)


def _declare(body: Any, name: str, doc: str | None, defaults: dict[str, object]) -> Callable[..., None]:
    positional = inspect.getfullargspec(body).args[-len(body.__defaults__) :]
    copy = FunctionType(body.__code__, body.__globals__, name, tuple(map(defaults.get, positional, body.__defaults__)))
    copy.__qualname__, copy.__doc__, copy.__kwdefaults__ = name, doc, body.__kwdefaults__
    copy.__annotations__ = {key: hint for key, hint in body.__annotations__.items() if key != "call"}
    return operator(writes="d", direct=True)(MethodType(copy, name))  # binds `call` with no extra Python frame


def scaled(call: str, a: Any, b: Any, recipe: Any, recipe_a: Any, recipe_b: Any, disable_ue8m0_cast: Any) -> Operands:
    """Splits two `(data, scales)` pairs."""
    a_data, a_scales = a if type(a) is tuple and len(a) == 2 else split_pair(call, "a", a)
    b_data, b_scales = b if type(b) is tuple and len(b) == 2 else split_pair(call, "b", b)
    if a_scales is None or b_scales is None:
        raise wrong_type(call, "a's scales" if a_scales is None else "b's scales", None, "a tensor")
    if disable_ue8m0_cast is not False:
        to_flag(call, "disable_ue8m0_cast", disable_ue8m0_cast)
    return a_data, a_scales, b_data, b_scales, recipe, recipe_a, recipe_b


def plain(a: Any, b: Any) -> Operands:
    """The same for two tensors with no scales."""
    return a, None, b, None, None, None, None
