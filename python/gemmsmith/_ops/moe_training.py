"""The forward and backward passes of an expert layer in training. `moe_gradients` hands them to autograd.

For a slot with token x and routing weight w, the layer computes `h = activation(w_gate_up @ x)`, and adds
`w_down @ (w h)` to the token's result. With `dh = w_down.T @ dy`, the gradient of w is the dot product of dh and h. So
the down product's output is not kept, and of all that has a row for each slot, only `w_gate_up @ x` is.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith._ops.gate_slopes import Gate
from gemmsmith._ops.moe import _moe, combine, empty_result
from gemmsmith._ops.quantize import swiglu_quantize
from gemmsmith._ops.slot_gemms import Bf16Gemms, Fp8Gemms, Operand, Slots, Weights, dequantize_experts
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


class Kept(NamedTuple):
    """What a forward pass leaves for the backward pass, which can also compute it again."""

    gate_up: Tensor  # BF16 [slots, 2I]
    slots: Slots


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
    rows = torch.arange(slots.order.shape[0], dtype=torch.int32, device=slots.ends.device)
    return torch.searchsorted(slots.ends, rows, right=True).clamp_max(slots.ends.shape[0] - 1)


@operator(fake=lambda x, **_: empty_result("nn.Experts", x), public_name="nn.Experts")
def trainable_moe(x: Tensor, w_gate_up: Tensor, w_down: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
    """`moe` in FP8, for weights that are not quantised yet. It is differentiable in them too."""
    return _moe(x, weight_pair(w_gate_up), weight_pair(w_down), topk_idx, topk_weights)


def _empty_results(x: Tensor, gate_up_data: Tensor, topk_idx: Tensor, **_: object) -> tuple[Tensor, ...]:
    experts, rows = gate_up_data.shape[:2]
    slots = [x.new_empty(shape, dtype=torch.int32) for shape in ((topk_idx.numel(),), topk_idx.shape, (experts,))]
    return empty_result("moe", x), x.new_empty((topk_idx.numel(), rows), dtype=torch.bfloat16), *slots


@operator(fake=_empty_results, public_name="moe")
def moe_keeping_gate_up(
    x: Tensor,
    gate_up_data: Tensor,
    gate_up_scales: Tensor | None,
    down_data: Tensor,
    down_scales: Tensor | None,
    topk_idx: Tensor,
    topk_weights: Tensor,
    activation_clamp: float | None,
    expert_map: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result of `moe` in FP8, and the tensors of a `Kept`. Weights without scales are quantised on the way."""
    w_gate_up = Weights(gate_up_data, gate_up_scales).operand(quantizes=True)
    w_down = Weights(down_data, down_scales).operand(quantizes=True)

    def run_whole_layer(tokens: slice) -> None:
        routing = topk_idx[tokens], topk_weights[tokens]
        _moe(x[tokens], w_gate_up, w_down, *routing, activation_clamp=activation_clamp, expert_map=expert_map)

    try:
        run_whole_layer(slice(0))  # the layer's own checks, with nothing to compute
    except RuntimeError:
        run_whole_layer(slice(None))  # is refused too, and its message has the true shapes
        raise

    slots = Slots.sorted(topk_idx, expert_map, down_data.shape[0])
    gemms = Fp8Gemms(slots)
    gate_up = gemms.product(gemms.operand(x, of_tokens=True), Weights(*w_gate_up))
    h, h_scales = swiglu_quantize(gate_up, activation_clamp=activation_clamp, aligned=True)
    h_scales.mul_(slots.column_of(topk_weights))  # a factor of a whole row changes only its scales
    return _summed(gemms.product(Operand((h, h_scales)), Weights(*w_down)), slots), gate_up, *slots


def layer_gradients(gradient: Tensor, layer: Layer, needs: Needs, kept: Kept | None) -> list[Tensor | None]:
    """Those of `x`, `w_gate_up`, `w_down` and `topk_weights`, from that of the result. None if it is not needed."""
    x, w_gate_up, w_down = layer[:3]
    if layer.is_empty():
        inputs = zip((x, w_gate_up.data, w_down.data, layer.topk_weights), needs, strict=True)
        return [gradient.new_zeros(like.shape, dtype=dtype) if dtype else None for like, dtype in inputs]

    slots = Slots.sorted(layer.topk_idx, layer.expert_map, w_down.data.shape[0]) if kept is None else kept.slots
    gemms = Fp8Gemms(slots) if layer.trains_in_fp8() else Bf16Gemms(slots)
    if not layer.trains_in_fp8() and w_gate_up.scales is not None and w_down.scales is not None:
        scales = w_gate_up.scales
        if layer.alternating_rows and scales.shape[1:] == (2,):  # one for the gate rows, and one for the up rows
            scales = scales.repeat(1, w_gate_up.data.shape[1] // 2)
        w_gate_up = Weights(dequantize_experts(w_gate_up.data, scales))
        w_down = Weights(dequantize_experts(w_down.data, w_down.scales))
    gate_up = gemms.product(gemms.operand(x, of_tokens=True), w_gate_up) if kept is None else kept.gate_up
    x_gradient = w_gate_up_gradient = w_down_gradient = topk_weights_gradient = None

    dy = gemms.operand(gradient, of_tokens=True, with_columns=needs.w_down is not None)
    dh = gemms.product(dy, w_down.transposed())
    w = slots.column_of(layer.topk_weights).bfloat16()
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
        w_down_gradient = gemms.weight_gradient(dy, gemms.operand(h * w, with_columns=True), needs.w_down)
    del dy, dh, h  # each has a row for every slot

    if needs.x or needs.w_gate_up:
        d_gate_up = gemms.operand(gate_up_gradient, with_columns=needs.w_gate_up is not None)
        del gate_up_gradient
        if needs.x:
            x_gradient = _summed(gemms.product(d_gate_up, w_gate_up.transposed()), slots)
        if needs.w_gate_up:
            tokens = gemms.operand(x, of_tokens=True, with_columns=True)
            w_gate_up_gradient = gemms.weight_gradient(d_gate_up, tokens, needs.w_gate_up)
    return [x_gradient, w_gate_up_gradient, w_down_gradient, topk_weights_gradient]


def _summed(rows: Tensor, slots: Slots) -> Tensor:
    """The sum of each token's rows."""
    sums = rows.new_empty((slots.rows.shape[0], rows.shape[1]))
    combine(sums, rows, slots.rows)
    return sums
