"""Hands each family of GEMM calls to the library."""

from typing import Any, TypeAlias

from gemmsmith import _native
from gemmsmith._arguments import (
    check_compiled_dims,
    split_pair,
    to_flag,
    wrong_type,
)

Operands: TypeAlias = tuple[Any, Any, Any, Any, Any, Any, Any]
"""a, its scales, b, its scales, recipe, recipe_a and recipe_b: the first arguments of every export."""

_USUAL_DIMS = ("nk", "mn")


def scaled(call: str, a: Any, b: Any, recipe: Any, recipe_a: Any, recipe_b: Any, disable_ue8m0_cast: Any) -> Operands:
    a_data, a_scales = a if type(a) is tuple and len(a) == 2 else split_pair(call, "a", a)
    b_data, b_scales = b if type(b) is tuple and len(b) == 2 else split_pair(call, "b", b)
    if a_scales is None or b_scales is None:
        raise wrong_type(call, "a's scales" if a_scales is None else "b's scales", None, "a tensor")
    if disable_ue8m0_cast is not False:
        to_flag(call, "disable_ue8m0_cast", disable_ue8m0_cast)
    return a_data, a_scales, b_data, b_scales, recipe, recipe_a, recipe_b


def plain(a: Any, b: Any) -> Operands:
    return a, None, b, None, None, None, None


def scaled_dense(
    call: str,
    a: Any,
    b: Any,
    d: Any,
    c: Any,
    recipe: Any,
    recipe_a: Any,
    recipe_b: Any,
    compiled_dims: Any,
    disable_ue8m0_cast: Any,
    alpha: Any,
    bias: Any,
    constant_weights: Any,
) -> None:
    """The call whose time on the host matters most, so usual arguments reach the library with no further call."""
    a_data, a_scales = a if type(a) is tuple and len(a) == 2 else split_pair(call, "a", a)
    b_data, b_scales = b if type(b) is tuple and len(b) == 2 else split_pair(call, "b", b)
    if a_scales is None or b_scales is None or type(disable_ue8m0_cast) is not bool:
        scaled(call, a, b, recipe, recipe_a, recipe_b, disable_ue8m0_cast)  # for its checks
    if compiled_dims not in _USUAL_DIMS:
        check_compiled_dims(call, compiled_dims)
    if type(constant_weights) is not bool:
        constant_weights = to_flag(call, "constant_weights", constant_weights)
    native = getattr(_native, call)
    native(a_data, a_scales, b_data, b_scales, recipe, recipe_a, recipe_b, d, alpha, c, bias, constant_weights)


def plain_dense(
    call: str, a: Any, b: Any, d: Any, c: Any, compiled_dims: Any, alpha: Any, bias: Any, constant_weights: Any
) -> None:
    if compiled_dims not in _USUAL_DIMS:
        check_compiled_dims(call, compiled_dims)
    if type(constant_weights) is not bool:
        constant_weights = to_flag(call, "constant_weights", constant_weights)
    getattr(_native, call)(a, None, b, None, None, None, None, d, alpha, c, bias, constant_weights)


def contiguous(
    call: str,
    operands: Operands,
    d: Any,
    layout: Any,
    compiled_dims: Any,
    use_psum_layout: Any,
    ensure_zero_padding: Any,
    expected_m: Any,
    alpha: Any,
    constant_weights: Any,
) -> None:
    if compiled_dims not in _USUAL_DIMS:
        check_compiled_dims(call, compiled_dims)
    if use_psum_layout is not False:
        use_psum_layout = to_flag(call, "use_psum_layout", use_psum_layout)
    if ensure_zero_padding is not True:
        to_flag(call, "ensure_zero_padding", ensure_zero_padding)
    if constant_weights is not False:
        constant_weights = to_flag(call, "constant_weights", constant_weights)
    getattr(_native, call)(*operands, d, alpha, layout, use_psum_layout, expected_m, constant_weights)


def masked(
    call: str,
    operands: Operands,
    d: Any,
    masked_m: Any,
    expected_m: Any,
    compiled_dims: Any,
    alpha: Any,
    constant_weights: Any,
) -> None:
    if compiled_dims not in _USUAL_DIMS:
        check_compiled_dims(call, compiled_dims)
    if constant_weights is not False:
        constant_weights = to_flag(call, "constant_weights", constant_weights)
    getattr(_native, call)(*operands, d, alpha, masked_m, expected_m, constant_weights)
