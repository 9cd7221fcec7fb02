"""A linear layer with a quantised weight, in one call. PyTorch is imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gemmsmith import _native
from gemmsmith._arguments import Pair, check_flag, check_tensor, check_torch_tensor, split_pair
from gemmsmith._tracing import operator

if TYPE_CHECKING:
    import torch

_CALL = "linear"
_MOST_DIMENSIONS = 4  # that the library takes


def linear(
    x: torch.Tensor, weight: Pair, bias: torch.Tensor | None = None, *, constant_weights: bool = False
) -> torch.Tensor:
    """`x @ weight.T + bias`, with `x` quantised to FP8 in blocks of 1 x 128 on the way.

    The result has the bits of `quantize` followed by `fp8_gemm_nt`. It is differentiable in `x` and `bias`.

    Args:
        x: BF16, FP16 or FP32, [..., K].
        weight: `(data, scales)` for [N, K]: FP8 in blocks of 128 x 128, or MXFP4.
        bias: BF16, FP16 or FP32, [N].
        constant_weights: A promise that no earlier kernel still writes the weight, so its load may start earlier.

    Returns:
        A contiguous [..., N] in `x`'s dtype.
    """
    import torch

    if (getattr(x, "requires_grad", False) or getattr(bias, "requires_grad", False)) and torch.is_grad_enabled():
        from gemmsmith._gradients import FrozenLinear

        result: torch.Tensor = FrozenLinear.apply(x, *split_pair(_CALL, "weight", weight), bias, constant_weights)
        return result
    return _linear(x, weight, bias, constant_weights=constant_weights)


def _empty_result(x: torch.Tensor, weight: Any, **_: object) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], *weight[0].shape[:1]))


@operator(fake=_empty_result)
def _linear(
    x: torch.Tensor, weight: Pair, bias: torch.Tensor | None = None, *, constant_weights: bool = False
) -> torch.Tensor:
    data, scales = split_pair(_CALL, "weight", weight)
    if constant_weights is not False and constant_weights is not True:
        check_flag(_CALL, "constant_weights", constant_weights)
    try:
        result = x.new_empty((*x.shape[:-1], *data.shape[:1]))
        if x.is_contiguous() and x.dim() <= _MOST_DIMENSIONS and not x.is_neg():
            _native.linear(x, data, scales, bias, result, bool(constant_weights))
        else:
            rows = x.resolve_neg().unsqueeze(0).flatten(0, -2)
            _native.linear(rows, data, scales, bias, result.unsqueeze(0).flatten(0, -2), bool(constant_weights))
    except Exception:
        _name_wrong_argument(x, data, scales, bias)
        raise
    return result


def _name_wrong_argument(x: Any, data: Any, scales: Any, bias: Any) -> None:
    """Looking only after a failure keeps a good call fast."""
    try:
        check_torch_tensor(_CALL, "x", x)
        for name, value in {"x": x, "weight": data, "weight's scales": scales}.items():
            check_tensor(_CALL, name, value)
        if bias is not None:
            check_tensor(_CALL, "bias", bias)
    except (RuntimeError, TypeError) as error:
        raise error from None
