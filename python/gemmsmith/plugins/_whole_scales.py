"""The GEMM of both servers' FP8 layers with a scale for each channel or tensor. `torch.compile` traces it."""

import torch
from torch import Tensor

import gemmsmith


def multiply_with_whole_scales(
    x: tuple[Tensor, Tensor],
    weight: tuple[Tensor, Tensor],
    bias: Tensor | None,
    dtype: torch.dtype,
    *,
    constant_weights: bool = False,
) -> Tensor:
    """[M, N], from E4M3 [M, K] with 1 or M scales, and E4M3 [K, N] with 1 or N."""
    (rows, row_scales), (data, scales) = x, weight
    k, n = data.shape
    result = rows.new_empty((rows.shape[0], n), dtype=dtype)
    # One scale is repeated with a stride of 0, so that the recipe does not depend on M.
    a, b = (rows, row_scales.reshape(-1, 1).expand(rows.shape[0], 1)), (data.t(), scales.reshape(-1, 1))
    recipe = 1, n if scales.numel() == 1 else 1, k
    gemmsmith.fp8_gemm_nt(a, b, result, recipe=recipe, bias=bias, constant_weights=constant_weights)
    return result
