"""Both passes of SwiGLU experts in FP8, by the recipe of `nn.Linear`. Each is one operator, made of native kernels.

A matrix with a row for each slot is quantised in the *plain* form for a product with weights, and in the *transposed*
one for a weight's gradient, whose sum runs over an expert's rows. Its blocks then start anew with each expert.
"""

from typing import Any

import torch
from torch import Tensor

from gemmsmith._ffi import native
from gemmsmith._ops.grouped_mm import multiply_padded_groups
from gemmsmith._ops.moe import _moe, empty_result
from gemmsmith._ops.quantize import TOKEN_BLOCK, swiglu_quantize
from gemmsmith._ops.quantize_kernels import empty_pair
from gemmsmith._ops.slot_gemms import Fp8Gemms, Weights
from gemmsmith._ops.slots import Slots, sort_slots
from gemmsmith._torch.decorator import operator

_TILE = TOKEN_BLOCK[1]
_ABSENT = (None, None)


def _empty_results(x: Tensor, gate_up_data: Tensor, topk_idx: Tensor, **_: object) -> tuple[Tensor, Tensor]:
    return empty_result("moe", x), x.new_empty((topk_idx.numel(), gate_up_data.shape[1]), dtype=torch.bfloat16)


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
) -> tuple[Tensor, Tensor]:
    """The result of `moe`, and its first product, BF16 [slots, 2I]. Weights without scales are quantised on the way."""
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

    slots = Slots(*sort_slots(topk_idx, topk_weights, expert_map, down_data.shape[0]))
    product = Fp8Gemms(slots).product
    gate_up = product(quantize_slots(x, slots, of_tokens=True)[0], Weights(*w_gate_up))
    h, h_scales = swiglu_quantize(gate_up, activation_clamp=activation_clamp, aligned=True)
    h_scales.mul_(slots.weights.unsqueeze(1))  # a factor of a whole row changes only its scales
    return slots.summed(product((h, h_scales), Weights(*w_down))), gate_up


def _empty_gradients(
    gradient: Tensor, gate_up_t: Tensor, down_t: Tensor, topk_idx: Tensor, **named: Any
) -> tuple[Tensor, ...]:
    forms = (
        (gradient.shape, torch.bfloat16 if named["needs_x"] else None),
        (gate_up_t.mT.shape, named["gate_up_dtype"]),
        (down_t.mT.shape, named["down_dtype"]),
        (topk_idx.shape, torch.float32 if named["needs_topk_weights"] else None),
    )
    return tuple(gradient.new_empty(shape if dtype else 0, dtype=dtype) for shape, dtype in forms)


@operator(fake=_empty_gradients, public_name="moe")
def swiglu_moe_gradients(
    gradient: Tensor,
    x: Tensor,
    gate_up: Tensor | None,
    gate_up_t: Tensor,
    gate_up_t_scales: Tensor | None,
    down_t: Tensor,
    down_t_scales: Tensor | None,
    topk_idx: Tensor,
    topk_weights: Tensor,
    activation_clamp: float | None,
    expert_map: Tensor | None,
    needs_x: bool,
    gate_up_dtype: torch.dtype | None,
    down_dtype: torch.dtype | None,
    needs_topk_weights: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `x`, of each weight that has a dtype, and of `topk_weights`. One that is not needed is empty.

    The weights come transposed. Without `gate_up`, the first product is computed again.
    """
    w_gate_up_t, w_down_t = Weights(gate_up_t, gate_up_t_scales), Weights(down_t, down_t_scales)
    slots = Slots(*sort_slots(topk_idx, topk_weights, expert_map, down_t.shape[0]))
    product = Fp8Gemms(slots).product
    x_gradient, gate_up_gradient, down_gradient, topk_weights_gradient = (gradient.new_empty(0) for _ in range(4))
    if gate_up is None:
        gate_up = product(quantize_slots(x, slots, of_tokens=True)[0], w_gate_up_t.transposed())

    # Each matrix with a row for every slot is dropped after its last use.
    dy, dy_t = quantize_slots(gradient, slots, of_tokens=True, transposed=down_dtype is not None)
    dh = product(dy, w_down_t)
    del dy
    h_t = empty_forms(dh, slots, plain=False, transposed=down_dtype is not None)[1]
    terms = dh.new_empty((len(dh), -(-dh.shape[1] // _TILE)), dtype=torch.float32) if needs_topk_weights else None
    d_gate_up, d_gate_up_t = swiglu_backward(
        gate_up, dh, slots, activation_clamp, terms, h_t, plain=needs_x, transposed=gate_up_dtype is not None
    )
    del dh
    if terms is not None:
        topk_weights_gradient = slots.by_token(terms.sum(1))
    if down_dtype is not None:
        down_gradient = _weight_gradient(dy_t, h_t, slots, down_dtype)
    del dy_t, h_t
    if needs_x:
        x_gradient = slots.summed(product(d_gate_up, w_gate_up_t))
    del d_gate_up
    if gate_up_dtype is not None:
        x_t = quantize_slots(x, slots, of_tokens=True, plain=False, transposed=True)[1]
        gate_up_gradient = _weight_gradient(d_gate_up_t, x_t, slots, gate_up_dtype)
    return x_gradient, gate_up_gradient, down_gradient, topk_weights_gradient


def quantize_slots(
    matrix: Tensor, slots: Slots, *, of_tokens: bool = False, plain: bool = True, transposed: bool = False
) -> tuple[Any, Any]:
    """The pairs of both forms. The BF16 matrix has a row for each slot or, with `of_tokens`, for each token."""
    if matrix.stride(1) != 1:  # as the gradient of a sum is. Each token is read top-k times
        matrix = matrix.contiguous()
    forms = empty_forms(matrix, slots, plain=plain, transposed=transposed)
    native.quantize_slots(*slots, matrix, of_tokens, *forms[0], *forms[1])
    return forms


def swiglu_backward(
    gate_up: Tensor,
    dh: Tensor,
    slots: Slots,
    clamp: float | None,
    terms: Tensor | None,
    h_t: Any,
    *,
    plain: bool,
    transposed: bool,
) -> tuple[Any, Any]:
    """Both forms of the gradient of `gate_up`, from `dh`, that of h before it is weighted.

    It also writes the transposed form of the weighted h into the pair `h_t`, and into `terms` the sum of `dh * h` over
    each 128 columns.
    """
    if dh.shape[1] % _TILE and (plain or transposed):  # a block would span gate and up, which the kernel holds apart
        gradient = gate_up.new_empty(gate_up.shape)
        native.swiglu_backward(*slots, gate_up, dh, clamp, terms, *h_t, *_ABSENT, *_ABSENT, gradient)
        return quantize_slots(gradient, slots, plain=plain, transposed=transposed)
    forms = empty_forms(gate_up, slots, plain=plain, transposed=transposed)
    native.swiglu_backward(*slots, gate_up, dh, clamp, terms, *h_t, *forms[0], *forms[1], None)
    return forms


def empty_forms(like: Tensor, slots: Slots, *, plain: bool, transposed: bool) -> tuple[Any, Any]:
    """Uninitialised pairs for a matrix as wide as `like`, or `(None, None)` for a form that is not asked for."""
    rows, padded_rows, columns = len(slots.tokens), len(slots.tiles) * _TILE, like.shape[1]
    return (
        empty_pair(like, (rows, columns), TOKEN_BLOCK, aligned=True) if plain else _ABSENT,
        empty_pair(like, (columns, padded_rows), TOKEN_BLOCK, aligned=True) if transposed else _ABSENT,
    )


def _weight_gradient(left: Any, right: Any, slots: Slots, dtype: torch.dtype) -> Tensor:
    """`left.T @ right` over each expert's rows, from their transposed forms."""
    result: Tensor = left[0].new_empty((len(slots.ends), len(left[0]), len(right[0])), dtype=dtype)
    multiply_padded_groups((left[0].mT, left[1].mT), (right[0].mT, right[1].mT), result, slots.padded_lengths)
    return result
