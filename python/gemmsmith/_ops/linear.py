"""A linear layer in FP8, in one call. PyTorch is imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import Pair, split_pair, to_flag
from gemmsmith._ops.formats import widen_whole_scales
from gemmsmith._ops.quantize import WEIGHT_BLOCK, quantize
from gemmsmith._torch.decorator import operator

if TYPE_CHECKING:
    import torch

_CALL = "linear"
MAX_DIMENSIONS = 4  # of a tensor that the library takes


def empty_result(x: torch.Tensor, weight: Any, **_: object) -> torch.Tensor:
    data = weight[0] if isinstance(weight, list) else weight
    return x.new_empty((*x.shape[:-1], *data.shape[:1]))


def as_rows(call: str, x: torch.Tensor, result: torch.Tensor, residual: torch.Tensor | None) -> tuple[Any, Any, Any]:
    """The three as matrices, for tensors whose leading dimensions the library cannot read as one."""
    if residual is not None and residual.shape != result.shape:
        raise RuntimeError(
            f"{call}: residual has shape {list(residual.shape)}, but the result has {list(result.shape)}. Pass a "
            "residual of that shape."
        )
    rows = None if residual is None else residual.contiguous().unsqueeze(0).flatten(0, -2)
    return x.unsqueeze(0).flatten(0, -2), result.unsqueeze(0).flatten(0, -2), rows


@operator(fake=empty_result)
def linear(
    x: torch.Tensor,
    weight: Pair,
    bias: torch.Tensor | None = None,
    *,
    constant_weights: bool = False,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """`activation(x @ weight.T + bias) + residual`, with `x` quantised to FP8 on the way.

    Its blocks are 1 x 128. For an FP8 weight in blocks of 32 along K they are 1 x 32, with powers of two as scales.
    Without an activation, the result has the bits of `quantize` followed by `fp8_gemm_nt`.
    It is differentiable in `x`, `bias` and `residual`.

    Args:
        x: BF16, FP16 or FP32, [..., K].
        weight: `(data, scales)` for [N, K], whose dtypes and shapes say its format: MXFP4; FP8 in blocks of 128 x 128,
            32 x 32, 1 x 128 or 1 x 32, with FP32 or UE8M0 scales; or FP8 with a scale per channel ([N, 1] or [N]) or
            per tensor ([1, 1], [1] or []). The last two may be BF16 or FP16, at the cost of a conversion in each call,
            which `scales.float()` saves.
        bias: BF16, FP16 or FP32, [N].
        constant_weights: A promise that no earlier kernel still writes the weight, so its load may start earlier.
        activation: "gelu", "gelu_tanh", "silu", "relu" or "relu2", the square of ReLU. The GEMM applies it in FP32.
            When a derivative is needed it runs apart, on the result rounded to `x`'s dtype.
        residual: Of the result's shape and dtype. It is added in FP32, before the result is rounded.

    Returns:
        A contiguous [..., N] in `x`'s dtype.
    """
    data: Any
    data, scales = weight if type(weight) is tuple and len(weight) == 2 else split_pair(_CALL, "weight", weight)
    if constant_weights is not False and constant_weights is not True:
        constant_weights = to_flag(_CALL, "constant_weights", constant_weights)
    if getattr(scales, "itemsize", 4) == 2:
        scales, constant_weights = widen_whole_scales(data, scales), False  # the conversion writes the new scales
    result = x.new_empty(*x.shape[:-1], *data.shape[:1])  # PyTorch parses a tuple of sizes more slowly
    if x.is_contiguous() and x.dim() <= MAX_DIMENSIONS and (residual is None or residual.is_contiguous()):
        native.linear(x, data, scales, bias, result, constant_weights, activation, residual)
    else:
        rows, out, residual = as_rows(_CALL, x, result, residual)
        native.linear(rows, data, scales, bias, out, constant_weights, activation, residual)
    return result


@operator(fake=empty_result, public_name="nn.Linear")
def trainable_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`linear`, for a weight that is not quantised yet. It is differentiable in all three."""
    return linear(x, quantize(weight, WEIGHT_BLOCK, aligned=True), bias)
