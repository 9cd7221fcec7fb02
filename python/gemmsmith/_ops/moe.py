"""The mixture-of-experts layer on one rank. The public `moe`, which may also span ranks, is in `_distributed`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import Pair, Tensor, split_pair, to_flag, wrong_type
from gemmsmith._ops.formats import widen_whole_scales
from gemmsmith._torch.declaration import DECLARED
from gemmsmith._torch.decorator import operator

if TYPE_CHECKING:
    import torch

LEARNS = "x w_gate_up w_down"


def empty_result(call: str, x: Tensor | Pair) -> torch.Tensor:
    import torch

    tokens = _data_and_scales(call, "x", x)[0]
    if not isinstance(tokens, torch.Tensor):
        raise wrong_type(call, "x", tokens, "a PyTorch tensor, unless out is given")
    return torch.empty(tokens.shape, dtype=torch.bfloat16, device=tokens.device)


@operator(fake=lambda x, **_: empty_result("moe", x), learns=LEARNS)
def _moe(
    x: Tensor | Pair,
    w_gate_up: Tensor | Pair,
    w_down: Tensor | Pair,
    topk_idx: Tensor,
    topk_weights: Tensor,
    *,
    activation_clamp: float | None = None,
    expert_map: Tensor | None = None,
    activation: str = "swiglu",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alternating_rows: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> torch.Tensor:
    """`local_moe` into a new tensor."""
    out = empty_result("moe", x)
    run_layer = DECLARED["local_moe"].function  # its wrapper would only test the same tensors again
    run_layer(
        out,
        x,
        w_gate_up,
        w_down,
        topk_idx,
        topk_weights,
        activation_clamp=activation_clamp,
        expert_map=expert_map,
        activation=activation,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        alternating_rows=alternating_rows,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
    )
    return out


@operator(writes="out counts", learns=LEARNS)
def local_moe(
    out: Tensor,
    x: Tensor | Pair,
    w_gate_up: Tensor | Pair,
    w_down: Tensor | Pair,
    topk_idx: Tensor,
    topk_weights: Tensor,
    *,
    activation_clamp: float | None = None,
    expert_map: Tensor | None = None,
    interleaved: bool = False,
    shuffled_scales: bool = False,
    scale_block: int | None = None,
    ue8m0: bool = False,
    counts: Tensor | None = None,
    expected_m: int = 0,
    call: str = "moe",
    activation: str = "swiglu",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alternating_rows: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> None:
    """The layer on one rank, with the options that expert parallelism and Mega MoE need.

    Args:
        interleaved: `w_gate_up` alternates 8 gate rows with 8 up rows. So do scales that have a row for each of its
            rows, but not those of 128x128 blocks.
        shuffled_scales: In each 128 rows of both weights' scales, row 32q + r has then moved to 4r + q.
        scale_block: 128 or 32, for quantising activations. By default that of a quantised `x`, or else 32 if a
            weight is FP8 in blocks of 32 along K, and 128 if not.
        ue8m0: Rounds the activations' scales up to powers of two. Blocks of 32, and packed scales of `x`, imply it.
        counts: int32 [E], to which the number of each expert's slots is added.
        expected_m: The rows that an expert usually gets, if that is not an even share of the slots. Only a hint.
        call: The public function's name, for messages.
    """
    if alternating_rows is not False:
        alternating_rows = to_flag(call, "alternating_rows", alternating_rows)
    operands = (
        *_data_and_scales(call, "x", x),
        *_weights(
            call,
            "w_gate_up",
            w_gate_up,
            has_halves=not interleaved and activation != "relu2",
            alternates=alternating_rows,
        ),
        *_weights(call, "w_down", w_down, has_halves=False),
    )
    gate = activation, activation_clamp, activation_alpha, activation_beta, alternating_rows, gate_up_bias, down_bias
    options = (scale_block or 0, expected_m, ue8m0, interleaved, shuffled_scales)
    native.moe(call, out, *operands, topk_idx, topk_weights, expert_map, counts, *options, *gate)


@operator(writes="out", public_name="moe")
def combine(out: Tensor, rows: Tensor, positions: Tensor) -> None:
    """Writes to `out[t]` the sum of `rows[positions[t, s]]` over `s`, in order and in FP32. -1 adds nothing."""
    native.moe_combine(out, rows, positions)


def _weights(call: str, name: str, weights: Tensor | Pair, *, has_halves: bool, alternates: bool = False) -> Any:
    """The data, and scales that the library takes. With `has_halves`, scales [E, 2] are those of gate and of up."""
    data, scales = _data_and_scales(call, name, weights)
    if getattr(scales, "itemsize", 4) == 2:
        scales = widen_whole_scales(data, scales)
    may_be_halves = has_halves and getattr(scales, "ndim", 3) == 2 and hasattr(scales, "expand")
    if may_be_halves and data.ndim == 3 and scales.shape == (data.shape[0], 2) and data.is_floating_point():
        halves = scales[:, :, None].expand(-1, -1, data.shape[1] // 2)
        scales = (halves.mT if alternates else halves).flatten(1)
    return data, scales


def _data_and_scales(call: str, name: str, operand: Tensor | Pair) -> Any:
    if type(operand) is tuple and len(operand) == 2:
        return operand
    return split_pair(call, name, operand) if isinstance(operand, (tuple, list)) else (operand, None)
