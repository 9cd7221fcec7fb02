"""The backward passes, by the recipe of DeepSeek-V3.

Every product takes E4M3 and adds in FP32. Activations and their gradients have a scale for each 128 elements along the
dimension that is summed, so each is quantised twice, in one pass. Weights have one for each block of 128 x 128.

A forward pass keeps its input in FP8. It keeps no quantised weight, which would outlive the weight that FSDP frees.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gemmsmith._formats import holds_fp4
from gemmsmith._gemm import bf16_gemm_nn, fp8_gemm_nt
from gemmsmith._grouped_mm import multiply_padded_groups, multiply_row_groups, quantize_groups
from gemmsmith._linear import _linear
from gemmsmith._quantize import MX_BLOCK, TOKEN_BLOCK, WEIGHT_BLOCK, dequantize, quantize, quantize_with_transpose

_WEIGHT_GRADIENT_RECIPE = (1, 1, 128)


def _as_rows(x: Tensor) -> Tensor:
    return x.unsqueeze(0).flatten(0, -2)


def _turned(pair: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return pair[0].mT, pair[1].mT


def _column_sums(gradient: Tensor) -> Tensor:
    """In FP32, which autograd rounds to the bias's dtype."""
    return _as_rows(gradient).sum(0, dtype=torch.float32)


class FrozenLinear(torch.autograd.Function):
    """`linear`, whose weight is a pair and gets no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None, constant: bool) -> Tensor:
        result = _linear(x, (data, scales), bias, constant_weights=constant)
        ctx.save_for_backward(data, scales)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        data, scales = ctx.saved_tensors
        x_gradient = None
        if ctx.needs_input_grad[0] and not holds_fp4(data) and scales.is_floating_point():
            x_gradient = _linear(gradient, _turned((data, scales)))
        elif ctx.needs_input_grad[0]:  # blocks of one row cannot be summed across rows
            weight = dequantize((data, scales), MX_BLOCK if holds_fp4(data) else TOKEN_BLOCK).bfloat16()
            x_gradient = gradient.new_empty((*gradient.shape[:-1], weight.shape[1]))
            bf16_gemm_nn(_as_rows(gradient).bfloat16(), weight, _as_rows(x_gradient))
        return x_gradient, None, None, _column_sums(gradient) if ctx.needs_input_grad[3] else None, None


class TrainableLinear(torch.autograd.Function):
    """`x @ weight.T + bias`, for a weight that is not quantised yet."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows, columns = quantize_with_transpose(_as_rows(x), aligned=True)
        result = x.new_empty((*x.shape[:-1], weight.shape[0]))
        fp8_gemm_nt(rows, quantize(weight, WEIGHT_BLOCK, aligned=True), _as_rows(result), bias=bias)
        ctx.save_for_backward(weight, *columns)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, *x_columns = ctx.saved_tensors
        rows, columns = quantize_with_transpose(_as_rows(gradient), aligned=True)
        x_gradient = None
        if ctx.needs_input_grad[0]:
            x_gradient = gradient.new_empty((*gradient.shape[:-1], weight.shape[1]))
            fp8_gemm_nt(rows, quantize(weight.mT, WEIGHT_BLOCK, aligned=True), _as_rows(x_gradient))
        weight_gradient = weight.new_empty(weight.shape)
        fp8_gemm_nt(columns, x_columns, weight_gradient, recipe=_WEIGHT_GRADIENT_RECIPE)
        return x_gradient, weight_gradient, _column_sums(gradient) if ctx.needs_input_grad[2] else None


class GroupedProduct(torch.autograd.Function):
    """`grouped_mm`. Blocks along the rows start anew with each group."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b_t: Tensor, offs: Tensor) -> Tensor:
        rows, columns, _ = _quantize_groups(a, offs, ctx.needs_input_grad[1])
        result = a.new_empty((a.shape[0], b_t.shape[2]))
        multiply_row_groups(rows, quantize(b_t.mT, WEIGHT_BLOCK, aligned=True), result, offs)
        ctx.save_for_backward(b_t, offs, *columns)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        b_t, offs, *a_columns = ctx.saved_tensors
        groups, k, n = b_t.shape
        rows, columns, lengths = _quantize_groups(gradient, offs, ctx.needs_input_grad[1])
        a_gradient = b_gradient = None
        if ctx.needs_input_grad[0]:
            a_gradient = gradient.new_empty((gradient.shape[0], k))
            multiply_row_groups(rows, quantize(b_t, WEIGHT_BLOCK, aligned=True), a_gradient, offs)
        # The gradient is laid out like b_t, which saves autograd a copy.
        if ctx.needs_input_grad[1] and b_t.stride(1) == 1:
            b_gradient = b_t.new_empty((groups, n, k))
            multiply_padded_groups(_turned(columns), _turned(a_columns), b_gradient, lengths)
            b_gradient = b_gradient.mT
        elif ctx.needs_input_grad[1]:
            b_gradient = b_t.new_empty((groups, k, n))
            multiply_padded_groups(_turned(a_columns), _turned(columns), b_gradient, lengths)
        return a_gradient, b_gradient, None


def _quantize_groups(x: Tensor, offs: Tensor, with_transpose: bool) -> tuple[Sequence[Tensor], Sequence[Tensor], Any]:
    if not with_transpose:
        return quantize(x, aligned=True), (), None
    results = quantize_groups(x, offs)
    return results[:2], results[2:4], results[4]
