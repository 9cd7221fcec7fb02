"""The forward and backward passes of an expert layer in training. `moe_gradients` hands them to autograd.

For a slot with token x and routing weight w, the layer computes `h = activation(w_gate_up @ x)`, and adds
`w_down @ (w h)` to the token's result. With `dh = w_down.T @ dy`, the gradient of w is the dot product of dh and h. So
the down product's output is not kept, and of all that has a row for each slot, only `w_gate_up @ x` is.

SwiGLU in FP8 has kernels of its own, in `swiglu_training`. Other layers differentiate the activation in PyTorch.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith._ops.gate_slopes import Gate
from gemmsmith._ops.moe import _moe, empty_result
from gemmsmith._ops.slot_gemms import Bf16Gemms, Fp8Gemms, Weights, dequantize_experts
from gemmsmith._ops.slots import Slots, sort_slots
from gemmsmith._ops.swiglu_training import swiglu_moe_gradients
from gemmsmith._ops.weight_pair import weight_pair
from gemmsmith._torch.decorator import operator


class Layer(NamedTuple):
    """The arguments of one call."""

    x: Tensor
    w_gate_up: Weights
    w_down: Weights
    topk_idx: Tensor
    topk_weights: Tensor
    activation_clamp: float | None = None
    expert_map: Tensor | None = None
    quantizes: bool = False  # weights without scales are then multiplied in FP8, and not in BF16
    activation: str = "swiglu"
    activation_alpha: float | None = None
    activation_beta: float | None = None
    alternating_rows: bool = False
    gate_up_bias: Tensor | None = None  # neither bias gets a gradient
    down_bias: Tensor | None = None

    def trains_in_fp8(self) -> bool:
        """Scales of other shapes do not fit the transposed weights, so their backward pass is in BF16."""
        return self.quantizes or (self.w_gate_up.is_block_fp8() and self.w_down.is_block_fp8())

    def is_fp8_swiglu(self) -> bool:
        return self.trains_in_fp8() and not gate_option(self._asdict())

    def is_empty(self) -> bool:
        return self.topk_idx.numel() == 0 or self.w_down.data.numel() == 0


def gate_option(options: Mapping[str, Any]) -> str | None:
    """The name of an option that makes a layer other than clamped SwiGLU on halves. The compiler traces this."""
    for name, default in GATE_DEFAULTS.items():
        if isinstance(options[name], Tensor) or options[name] != default:
            return name
    return None


GATE_DEFAULTS = {name: Layer._field_defaults[name] for name in Layer._fields[Layer._fields.index("activation") :]}


class Needs(NamedTuple):
    """The dtype of each gradient that is to be computed."""

    x: torch.dtype | None
    w_gate_up: torch.dtype | None
    w_down: torch.dtype | None
    topk_weights: torch.dtype | None


def activation_and_gradient(gate_up: Tensor, h_gradient: Tensor, clamp: float | None) -> tuple[Tensor, Tensor]:
    """`h = silu(gate) * up`, and the gradient of `gate_up` from that of h."""
    gate, up = gate_up.chunk(2, 1)
    if clamp is not None:  # in FP32, which holds any limit
        passes = torch.cat([gate.float() <= clamp, up.float().abs() <= clamp], 1)
        gate, up = gate.float().clamp(max=clamp).to(gate.dtype), up.float().clamp(-clamp, clamp).to(up.dtype)
    silu = torch.nn.functional.silu(gate)
    gradient = torch.cat([torch.ops.aten.silu_backward(h_gradient * up, gate), h_gradient * silu], 1)
    return silu * up, gradient if clamp is None else gradient.where(passes, 0)


def _any_activation_and_gradient(
    gate_up: Tensor, h_gradient: Tensor, layer: Layer, slots: Slots
) -> tuple[Tensor, Tensor]:
    """The same for any activation, with its bias. It takes several times the memory, since it works in FP32."""
    gate = Gate(*(getattr(layer, name) for name in Gate._fields))
    if layer.gate_up_bias is not None:
        gate_up = gate_up.float() + layer.gate_up_bias.index_select(0, _experts_of_rows(slots))
    h, slopes = gate.value_and_slopes(gate_up)
    return h.bfloat16(), gate.joined([(h_gradient * slope).bfloat16() for slope in slopes])


def _experts_of_rows(slots: Slots) -> Tensor:
    """The last expert stands in for none."""
    rows = torch.arange(slots.tokens.shape[0], dtype=torch.int32, device=slots.ends.device)
    return torch.searchsorted(slots.ends, rows, right=True).clamp_max(slots.ends.shape[0] - 1)


@operator(fake=lambda x, **_: empty_result("nn.Experts", x), public_name="nn.Experts")
def trainable_moe(x: Tensor, w_gate_up: Tensor, w_down: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
    """`moe` in FP8, for weights that are not quantised yet. It is differentiable in them too."""
    return _moe(x, weight_pair(w_gate_up), weight_pair(w_down), topk_idx, topk_weights)


def layer_gradients(gradient: Tensor, layer: Layer, needs: Needs, gate_up: Tensor | None) -> list[Tensor | None]:
    """Those of `x`, `w_gate_up`, `w_down` and `topk_weights`, from that of the result. None if it is not needed.

    `gate_up` is what `moe_keeping_gate_up` kept, if it ran.
    """
    if layer.is_empty():
        inputs = zip((layer.x, layer.w_gate_up.data, layer.w_down.data, layer.topk_weights), needs, strict=True)
        return [gradient.new_zeros(like.shape, dtype=dtype) if dtype else None for like, dtype in inputs]
    if not layer.is_fp8_swiglu():
        return _composed_gradients(gradient, layer, needs)
    found = swiglu_moe_gradients(
        gradient,
        layer.x,
        gate_up,
        *layer.w_gate_up.transposed().or_its_copy(),
        *layer.w_down.transposed().or_its_copy(),
        layer.topk_idx,
        layer.topk_weights,
        layer.activation_clamp,
        layer.expert_map,
        needs.x is not None,
        needs.w_gate_up,
        needs.w_down,
        needs.topk_weights is not None,
    )
    return [each.to(dtype) if dtype else None for each, dtype in zip(found, needs, strict=True)]


def _composed_gradients(gradient: Tensor, layer: Layer, needs: Needs) -> list[Tensor | None]:
    """The same from operations that the compiler can fuse. Weights that learn are in BF16 here."""
    x, w_gate_up, w_down = layer[:3]
    slots = Slots(*sort_slots(layer.topk_idx, layer.topk_weights, layer.expert_map, w_down.data.shape[0]))
    gemms: Any = Fp8Gemms(slots) if layer.trains_in_fp8() else Bf16Gemms(slots)
    if not layer.trains_in_fp8() and w_gate_up.scales is not None and w_down.scales is not None:
        scales = w_gate_up.scales
        if layer.alternating_rows and scales.shape[1:] == (2,):  # one for the gate rows, and one for the up rows
            scales = scales.repeat(1, w_gate_up.data.shape[1] // 2)
        w_gate_up = Weights(dequantize_experts(w_gate_up.data, scales))
        w_down = Weights(dequantize_experts(w_down.data, w_down.scales))
    gate_up = gemms.product(gemms.operand(x, of_tokens=True), w_gate_up)
    x_gradient = w_gate_up_gradient = w_down_gradient = topk_weights_gradient = None

    dy = gemms.operand(gradient, of_tokens=True)
    dh = gemms.product(dy, w_down.transposed())
    w = slots.weights.unsqueeze(1).bfloat16()
    if gate_option(layer._asdict()):
        h, gate_up_gradient = _any_activation_and_gradient(gate_up, dh * w, layer, slots)
    else:
        h, gate_up_gradient = activation_and_gradient(gate_up, dh * w, layer.activation_clamp)
    if needs.topk_weights:
        of_rows = (dh * h).sum(1, dtype=torch.float32)
        if layer.down_bias is not None:
            of_rows = of_rows + (gradient.float() @ layer.down_bias.float().T)[slots.tokens, _experts_of_rows(slots)]
        topk_weights_gradient = slots.by_token(of_rows).to(needs.topk_weights)
    if needs.w_down:
        w_down_gradient = gemms.weight_gradient(dy, h * w, needs.w_down)
    del dy, dh, h  # each has a row for every slot

    if needs.x:
        x_gradient = slots.summed(gemms.product(gemms.operand(gate_up_gradient), w_gate_up.transposed()))
    if needs.w_gate_up:
        w_gate_up_gradient = gemms.weight_gradient(gate_up_gradient, gemms.operand(x, of_tokens=True), needs.w_gate_up)
    return [x_gradient, w_gate_up_gradient, w_down_gradient, topk_weights_gradient]
