"""The derivative of `mlp`. The forward pass keeps only its inputs, and gate and up are computed again from those."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith._ffi.arguments import split_pair
from gemmsmith._ops.gate_slopes import Gate
from gemmsmith._ops.gradients import _column_sums, times_weight
from gemmsmith._ops.linear import linear
from gemmsmith._ops.mlp import mlp
from gemmsmith._torch.autograd import has_own_derivative
from gemmsmith._torch.declaration import DECLARED
from gemmsmith._torch.refusal import Function

_TENSORS = 8  # x, both pairs, both biases and the residual. `constant_weights` and the fields of a `Gate` follow


def _widened(x: Tensor) -> Tensor:
    """Gate and up have BF16's range, which FP16 lacks."""
    return x if x.dtype == torch.bfloat16 else x.float()


def _slopes(gate: Gate, x: Tensor, w_gate_up: Sequence[Tensor], bias: Tensor | None) -> list[Tensor]:
    return gate.value_and_slopes(linear(_widened(x), w_gate_up, bias).bfloat16())[1]


class _Mlp(Function):
    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        gate_up_bias, down_bias, residual, constant_weights = inputs[5 : _TENSORS + 1]
        return mlp(
            inputs[0],
            inputs[1:3],
            inputs[3:5],
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            residual=residual,
            constant_weights=constant_weights,
            **Gate(*inputs[_TENSORS + 1 :])._asdict(),
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:6])
        ctx.save_for_forward(*inputs[:6])
        ctx.gate = Gate(*inputs[_TENSORS + 1 :])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights, bias = ctx.saved_tensors
        needs = ctx.needs_input_grad
        gradients: list[Tensor | None] = [None] * len(needs)
        if needs[0] or needs[5]:
            h_gradient = times_weight(_widened(gradient), *weights[2:])
            parts = [(h_gradient * slope).to(h_gradient.dtype) for slope in _slopes(ctx.gate, x, weights[:2], bias)]
            gate_up_gradient = ctx.gate.joined(parts)
            gradients[0] = times_weight(gate_up_gradient, *weights[:2]) if needs[0] else None
            gradients[5] = _column_sums(gate_up_gradient) if needs[5] else None
        gradients[6] = _column_sums(gradient) if needs[6] else None
        gradients[7] = gradient if needs[7] else None
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        x, *weights, bias = ctx.saved_tensors  # zeros stand for a missing tangent
        parts = ctx.gate.parts(linear(_widened(tangents[0]), weights[:2], tangents[5]))
        h_tangent: Any = sum(
            part * slope for part, slope in zip(parts, _slopes(ctx.gate, x, weights[:2], bias), strict=True)
        )
        residual = None if tangents[7] is None else tangents[7].float()
        return linear(h_tangent, weights[2:], tangents[6], residual=residual).to(x.dtype)


def mlp_rule(*values: Any) -> Any:
    """As the rules in `gradients`."""
    named = DECLARED["mlp"].named(values)
    weights = [part for name in ("w_gate_up", "w_down") for part in split_pair("mlp", name, named[name])]
    if any(map(has_own_derivative, weights)):
        return "in its weights"
    others = ("gate_up_bias", "down_bias", "residual", "constant_weights", *Gate._fields)
    return _Mlp.apply(named["x"], *weights, *(named[name] for name in others))
