"""The layers' derivatives, by the recipe of DeepSeek-V3.

Every GEMM takes E4M3 and adds in FP32. Activations and their gradients have a scale for each 128 elements along the
dimension that is summed, so each is quantised twice, in one pass. Weights have one for each block of 128 x 128.

A forward pass keeps its input in FP8. It keeps no quantised weight, which would outlive the weight that FSDP frees.

An input's gradient, and a tangent, are the layer's own GEMM again, so they can be differentiated in turn. A weight's
gradient cannot, since it comes from the FP8 copy. That copy is a differentiable output of the forward pass only so
that the refusal is linked to the input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemmsmith._ffi.arguments import split_pair
from gemmsmith._ops.formats import holds_fp4
from gemmsmith._ops.gemm import fp8_gemm_nt
from gemmsmith._ops.grouped_mm import (
    _grouped_mm,
    empty_groups,
    multiply_padded_groups,
    multiply_row_groups,
    quantize_groups,
)
from gemmsmith._ops.linear import linear, trainable_linear
from gemmsmith._ops.moe_gradients import MOE_RULES
from gemmsmith._ops.quantize import TOKEN_BLOCK, WEIGHT_BLOCK, dequantize, quantize, quantize_with_transpose
from gemmsmith._ops.quantize_kernels import empty_pair
from gemmsmith._ops.weight_formats import weight_block
from gemmsmith._ops.weight_pair import weight_pair
from gemmsmith._torch.autograd import has_own_derivative, is_tracked
from gemmsmith._torch.decorator import operator
from gemmsmith._torch.eager import without_autograd
from gemmsmith._torch.refusal import Function, refuse_derivative

_WEIGHT_GRADIENT_RECIPE = (1, 1, 128)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "silu": torch.nn.functional.silu,
    "relu": torch.relu,
    "relu2": lambda x: x.relu() * x.relu(),  # autocast would run square() in FP32
}
_NO_SECOND_DERIVATIVE = (
    "{}: the gradient of {} comes from an FP8 copy of the input, so there is no second derivative through it. "
    "Detach that gradient, or use PyTorch's own layer here."
)


def _as_rows(x: Tensor) -> Tensor:
    return x.unsqueeze(0).flatten(0, -2)


def _transposed(pair: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return pair[0].mT, pair[1].mT


def _column_sums(gradient: Tensor) -> Tensor:
    """The bias's gradient in FP32, which autograd then rounds to the bias's dtype."""
    return _as_rows(gradient).sum(0, dtype=torch.float32)


def _sum_tangents(ctx: Any, *terms: Tensor | None) -> Tensor:
    """The result's tangent: the sum of the terms that are not None."""
    shape, dtype = ctx.result_form
    first, *others = (term for term in terms if term is not None)
    return sum(others, first).to(dtype).expand(shape).contiguous()


def _once_differentiable(call: str, name: str, weight_gradient: Tensor, *sources: Tensor) -> Tensor:
    if not any(map(is_tracked, sources)):
        return weight_gradient
    return refuse_derivative(_NO_SECOND_DERIVATIVE.format(call, name), weight_gradient, sources)


# Each forward pass is one operator, so that a tracer below autograd records something that can be differentiated.


def _empty_linear_results(x: Tensor, weight: Tensor, **_: object) -> tuple[Tensor, ...]:
    columns = empty_pair(x, _as_rows(x).mT.shape, TOKEN_BLOCK, aligned=True)
    return x.new_empty((*x.shape[:-1], weight.shape[0])), *columns


@operator(fake=_empty_linear_results, public_name="nn.Linear")
def linear_keeping_input(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """`trainable_linear`, and the pair of the transpose of `x`."""
    rows, columns = quantize_with_transpose(_as_rows(x), aligned=True)
    return _gemm(rows, weight_pair(weight), x, bias), *columns


def _empty_grouped_results(a: Tensor, b_t: Tensor, offs: Tensor) -> tuple[Tensor, ...]:
    return a.new_empty((a.shape[0], b_t.shape[2])), *empty_groups(a, offs)[2:4]


@operator(fake=_empty_grouped_results, public_name="grouped_mm")
def grouped_mm_keeping_input(a: Tensor, b_t: Tensor, offs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`grouped_mm`, and the pair of the transpose of `a`. Blocks along the rows start anew with each group."""
    results = quantize_groups(a, offs)
    return _grouped_gemm(results[:2], b_t.mT, a, offs), results[2], results[3]


def _times_fp8_weight(gradient: Tensor, data: Tensor, scales: Tensor) -> Tensor:
    """`gradient @ weight`, for scales that are per tensor, per channel or for blocks of 128 x 128."""
    if scales.numel() == 1:
        return linear(gradient, (data.mT, scales))
    if scales.shape in (data.shape[:1], (data.shape[0], 1)):  # the sum runs over the channels, so they are scaled first
        scaled = gradient * scales.flatten().float()
        return linear(scaled, (data.mT, scaled.new_ones(()))).to(gradient.dtype)
    return linear(gradient, (data.mT, scales.mT))


def times_weight(gradient: Tensor, data: Tensor, scales: Tensor) -> Tensor:
    """`gradient @ weight`, for any weight that `linear` takes."""
    block = weight_block(data, scales)
    spans_k = scales.dim() < 2 or scales.shape[1] == 1
    is_transposable = block == WEIGHT_BLOCK or (spans_k and block is not None and block[0] in (1, len(data)))
    if not holds_fp4(data) and scales.is_floating_point() and scales.itemsize > 1 and is_transposable:
        return _times_fp8_weight(gradient, data, scales)
    # Scales of one-row blocks do not fit the transposed weight.
    return gradient @ dequantize((data, scales), block).to(gradient.dtype)


class _FrozenLinear(Function):
    """`linear`, whose weight is a pair and gets no gradient."""

    @staticmethod
    def forward(x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None, constant: bool, residual: Any) -> Tensor:
        return linear(x, (data, scales), bias, constant_weights=constant, residual=residual)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:3])
        ctx.save_for_forward(*inputs[1:3])
        ctx.result_form = output.shape, output.dtype

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        x_gradient = times_weight(gradient, *ctx.saved_tensors) if needs[0] else None
        return (
            x_gradient,
            None,
            None,
            _column_sums(gradient) if needs[3] else None,
            None,
            gradient if needs[5] else None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        x_tangent, _, _, bias_tangent, _, residual_tangent = tangents  # zeros stand for a missing one
        return linear(x_tangent, ctx.saved_tensors, bias_tangent, residual=residual_tangent)


class _TrainableLinear(Function):
    """`trainable_linear`. It also returns the FP8 copy of `x` that it keeps."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
        return _without_views(linear_keeping_input(x, weight, bias))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save_for_backward(ctx, inputs, output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None
        weight, *x_columns = ctx.saved_tensors
        is_differentiated = is_tracked(gradient) or is_tracked(weight)
        x_gradient = weight_gradient = None
        with without_autograd():
            rows, columns = quantize_with_transpose(_as_rows(gradient), aligned=True)
            if ctx.needs_input_grad[0] and not is_differentiated:
                x_gradient = _gemm(rows, weight_pair(weight.mT), gradient)
            if ctx.needs_input_grad[1]:
                weight_gradient = gradient.new_empty(weight.shape, dtype=weight.dtype)
                fp8_gemm_nt(columns, x_columns, weight_gradient, recipe=_WEIGHT_GRADIENT_RECIPE)
        if ctx.needs_input_grad[0] and is_differentiated:
            x_gradient = trainable_linear(gradient, weight.mT)
        if weight_gradient is not None:
            weight_gradient = _once_differentiable("nn.Linear", "weight", weight_gradient, gradient, x_columns[1])
        return x_gradient, weight_gradient, _column_sums(gradient) if ctx.needs_input_grad[2] else None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        x_tangent, weight_tangent, bias_tangent = tangents
        x, weight, *x_columns = ctx.saved_tensors
        from_x = None if x_tangent is None else trainable_linear(x_tangent, weight)
        from_weight = None if weight_tangent is None else trainable_linear(x, weight_tangent)
        return _sum_tangents(ctx, from_x, from_weight, bias_tangent), *map(torch.zeros_like, x_columns)


class _GroupedGemm(Function):
    """`grouped_mm`, and the FP8 copy of `a` that it keeps."""

    @staticmethod
    def forward(a: Tensor, b_t: Tensor, offs: Tensor, keeps_a: bool) -> tuple[Tensor, ...]:
        return _without_views(grouped_mm_keeping_input(a, b_t, offs)) if keeps_a else (_grouped_mm(a, b_t, offs),)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save_for_backward(ctx, inputs, output, inputs[2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        b_t, offs, *a_columns = ctx.saved_tensors
        groups, k, n = b_t.shape
        is_differentiated = is_tracked(gradient) or is_tracked(b_t)
        a_gradient = b_gradient = None
        with without_autograd():
            rows, columns, lengths = _quantize_groups(gradient, offs, ctx.needs_input_grad[1])
            if ctx.needs_input_grad[0] and not is_differentiated:
                a_gradient = _grouped_gemm(rows, b_t, gradient, offs)
            # The gradient is laid out like b_t, which saves autograd a copy.
            if ctx.needs_input_grad[1] and b_t.stride(1) == 1:
                b_gradient = gradient.new_empty((groups, n, k), dtype=b_t.dtype)
                multiply_padded_groups(_transposed(columns), _transposed(a_columns), b_gradient, lengths)
                b_gradient = b_gradient.mT
            elif ctx.needs_input_grad[1]:
                b_gradient = gradient.new_empty((groups, k, n), dtype=b_t.dtype)
                multiply_padded_groups(_transposed(a_columns), _transposed(columns), b_gradient, lengths)
        if ctx.needs_input_grad[0] and is_differentiated:
            a_gradient = _grouped_mm(gradient, b_t.mT, offs)
        if b_gradient is not None:
            b_gradient = _once_differentiable("grouped_mm", "b_t", b_gradient, gradient, a_columns[1])
        return a_gradient, b_gradient, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        a_tangent, b_tangent, _, _ = tangents
        a, b_t, offs, *a_columns = ctx.saved_tensors
        from_a = None if a_tangent is None else _grouped_mm(a_tangent, b_t, offs)
        from_b = None if b_tangent is None else _grouped_mm(a, b_tangent, offs)
        return _sum_tangents(ctx, from_a, from_b), *map(torch.zeros_like, a_columns)


def _without_views(outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Detaches the FP8 copy, a padded view, since forward mode would demand that its tangent be padded too."""
    return outputs[0], outputs[1].detach(), outputs[2].detach()


def _save_for_backward(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor], *others: Tensor) -> None:
    """Saves the weight and the FP8 copy for a backward pass. The input is kept only until the tangent is made."""
    x, weight, *_ = inputs
    result, *columns = outputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(weight, *others, *columns)
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(x, weight, *others, *columns)
    ctx.result_form = result.shape, result.dtype


def _gemm(rows: Sequence[Tensor], weight: Sequence[Tensor], like: Tensor, bias: Tensor | None = None) -> Tensor:
    result = like.new_empty((*like.shape[:-1], weight[0].shape[0]))
    fp8_gemm_nt(rows, weight, _as_rows(result), bias=bias)
    return result


def _grouped_gemm(rows: Sequence[Tensor], weights: Tensor, like: Tensor, offs: Tensor) -> Tensor:
    result = like.new_empty((like.shape[0], weights.shape[1]))
    multiply_row_groups(rows, weight_pair(weights), result, offs)
    return result


def _quantize_groups(x: Tensor, offs: Tensor, with_transpose: bool) -> tuple[Sequence[Tensor], Sequence[Tensor], Any]:
    if not with_transpose:
        return quantize(x, aligned=True), (), None
    results = quantize_groups(x, offs)
    return results[:2], results[2:4], results[4]


def _linear_rule(
    x: Tensor, weight: Any, bias: Tensor | None, constant_weights: bool, activation: str | None, residual: Any
) -> Any:
    data, scales = split_pair("linear", "weight", weight)
    if any(has_own_derivative(part) for part in (data, scales)):
        return None
    if activation not in (None, *_ACTIVATIONS):
        return None  # the call itself then refuses it
    if activation is None:
        return _FrozenLinear.apply(x, data, scales, bias, constant_weights, residual)
    result = _ACTIVATIONS[activation](_FrozenLinear.apply(x, data, scales, bias, constant_weights, None))
    if residual is None:
        return result
    fits = isinstance(residual, Tensor) and (residual.shape, residual.dtype, residual.device) == (
        result.shape,
        result.dtype,
        result.device,
    )
    return result + residual if fits else None


def _trainable_linear_rule(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if not is_tracked(weight):
        return linear(x, weight_pair(weight), bias)
    return _TrainableLinear.apply(x, weight, bias)[0]


def _grouped_mm_rule(a: Tensor, b_t: Tensor, offs: Tensor) -> Any:
    return _GroupedGemm.apply(a, b_t, offs.contiguous(), is_tracked(b_t))[0]


# Each takes its operator's arguments and gives its result. If it has no derivative in one that is tracked, it gives
# None, or the condition for `no_derivative`.
RULES: dict[str, Callable[..., Any]] = {
    "linear": _linear_rule,
    "trainable_linear": _trainable_linear_rule,
    "linear_keeping_input": _TrainableLinear.apply,
    "grouped_mm": _grouped_mm_rule,
    "grouped_mm_keeping_input": lambda a, b_t, offs: _GroupedGemm.apply(a, b_t, offs, True),
    **MOE_RULES,
}
