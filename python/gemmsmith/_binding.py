"""Hands each family of GEMM calls to the library, and names the argument when tvm-ffi cannot convert one."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from gemmsmith import _native
from gemmsmith._arguments import (
    check_compiled_dims,
    check_integer,
    check_integers,
    check_number,
    check_tensor,
    split_pair,
    to_flag,
    wrong_type,
)

Operands: TypeAlias = tuple[Any, Any, Any, Any, Any, Any, Any]
"""a, its scales, b, its scales, recipe, recipe_a and recipe_b: the first arguments of every export."""

_USUAL_DIMS = ("nk", "mn")

# The check of each argument that may be None.
_OPTIONAL: dict[str, Callable[[str, str, Any], None]] = {
    "c": check_tensor,
    "bias": check_tensor,
    "recipe": partial(check_integers, length=3),
    "recipe_a": partial(check_integers, length=2),
    "recipe_b": partial(check_integers, length=2),
    "alpha": check_number,
    "expected_m_for_psum_layout": check_integer,
    "ks_cpu": check_integers,
}


def scaled(call: str, a: Any, b: Any, recipe: Any, recipe_a: Any, recipe_b: Any, disable_ue8m0_cast: Any) -> Operands:
    a_data, a_scales = split_pair(call, "a", a)
    b_data, b_scales = split_pair(call, "b", b)
    if a_scales is None or b_scales is None:
        raise wrong_type(call, "a's scales" if a_scales is None else "b's scales", None, "a tensor")
    if disable_ue8m0_cast is not False:
        to_flag(call, "disable_ue8m0_cast", disable_ue8m0_cast)
    return a_data, a_scales, b_data, b_scales, recipe, recipe_a, recipe_b


def plain(a: Any, b: Any) -> Operands:
    return a, None, b, None, None, None, None


def dense(
    call: str, operands: Operands, d: Any, c: Any, compiled_dims: Any, alpha: Any, bias: Any, constant_weights: Any
) -> None:
    if compiled_dims not in _USUAL_DIMS:
        check_compiled_dims(call, compiled_dims)
    if constant_weights is not False:
        constant_weights = to_flag(call, "constant_weights", constant_weights)
    native = getattr(_native, call)
    try:
        native(*operands, d, alpha, c, bias, constant_weights)
    except Exception:
        _name_wrong_argument(call, operands, d=d, c=c, bias=bias, alpha=alpha)
        raise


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
    native = getattr(_native, call)
    try:
        native(*operands, d, alpha, layout, use_psum_layout, expected_m, constant_weights)
    except Exception:
        _name_wrong_argument(
            call, operands, d=d, grouped_layout=layout, expected_m_for_psum_layout=expected_m, alpha=alpha
        )
        raise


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
    native = getattr(_native, call)
    try:
        native(*operands, d, alpha, masked_m, expected_m, constant_weights)
    except Exception:
        _name_wrong_argument(call, operands, d=d, masked_m=masked_m, expected_m=expected_m, alpha=alpha)
        raise


def k_grouped(
    call: str,
    operands: Operands,
    d: Any,
    ks_cpu: Any,
    layout: Any,
    c: Any,
    compiled_dims: Any,
    use_psum_layout: Any,
    alpha: Any,
) -> None:
    if compiled_dims not in _USUAL_DIMS:
        check_compiled_dims(call, compiled_dims)
    if use_psum_layout is not False:
        use_psum_layout = to_flag(call, "use_psum_layout", use_psum_layout)
    native = getattr(_native, call)
    try:
        native(*operands, d, alpha, c, ks_cpu, layout, use_psum_layout)
    except Exception:
        _name_wrong_argument(call, operands, d=d, ks_cpu=ks_cpu, grouped_layout=layout, c=c, alpha=alpha)
        raise


def _name_wrong_argument(call: str, operands: Operands, **others: Any) -> None:
    """Raises if an argument is of the wrong type. Looking only after a failure keeps a good call fast."""
    a, a_scales, b, b_scales, recipe, recipe_a, recipe_b = operands
    scales = {} if a_scales is None else {"a's scales": a_scales, "b's scales": b_scales}
    arguments = {"a": a, "b": b, **scales, **others, "recipe": recipe, "recipe_a": recipe_a, "recipe_b": recipe_b}
    try:
        for name, value in arguments.items():
            if name not in _OPTIONAL:
                (check_integer if name == "expected_m" else check_tensor)(call, name, value)
            elif value is not None:
                _OPTIONAL[name](call, name, value)
    except (RuntimeError, TypeError) as error:
        raise error from None  # tvm-ffi's own message would only confuse
