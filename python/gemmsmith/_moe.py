"""A whole mixture-of-experts layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gemmsmith import _native
from gemmsmith._arguments import Pair, Tensor, split_pair, wrong_type
from gemmsmith._tracing import DECLARED, operator

if TYPE_CHECKING:
    import torch

LEARNS = "w_gate_up w_down"
_MAP_WITH_GROUP = (
    "moe: expert_map was given together with group, whose ranks hold the experts in order. Map topk_idx instead."
)


def moe(
    x: Tensor | Pair,
    w_gate_up: Tensor | Pair,
    w_down: Tensor | Pair,
    topk_idx: Tensor,
    topk_weights: Tensor,
    *,
    activation_clamp: float | None = None,
    expert_map: Tensor | None = None,
    out: torch.Tensor | None = None,
    group: torch.distributed.ProcessGroup | None = None,
    max_tokens_per_rank: int | None = None,
) -> torch.Tensor:
    """Sends each token through its experts, `w_down @ (silu(gate) * up * weight)`, and adds up the results.

    It runs on the tensors' device. On a GPU it is queued on the current stream with no synchronisation, and may be
    captured in a CUDA graph. The result is repeatable. A backward pass through it raises.

    Args:
        x: [T, H] in bfloat16. With quantised weights it may be a `(data, scales)` pair in blocks of 1x128 or 1x32.
        w_gate_up: [E, 2I, H], each expert's gate rows and then its up rows. It is bfloat16, or a pair: FP8 in 128x128
            blocks, or MXFP4.
        w_down: [E, H, I], quantised if `w_gate_up` is.
        topk_idx: [T, top-k] in int32 or int64. A slot that names no expert, as -1 does, adds nothing.
        topk_weights: [T, top-k] in float32, bfloat16 or float16.
        activation_clamp: Holds gate at or below it, and up within it on both sides.
        expert_map: For each number that `topk_idx` may hold, the expert's place in the weights, or -1 if it has none.
        out: Where to write the result: [T, H] in bfloat16, or in float32 for sums that are not rounded.
        group: Spreads the experts over a process group, all of whose ranks make the call. The weights are then this
            rank's share, and `topk_idx` numbers all ranks' experts. It waits for the GPU once, to count tokens.
        max_tokens_per_rank: With `group`, pads every rank's tokens to this many. The call then waits for nothing, and
            may be captured.

    Returns:
        `out`, or a new bfloat16 [T, H].

    Raises:
        RuntimeError: A shape, dtype or device is wrong, or `out` overlaps another tensor. Nothing is written.
        TypeError: An argument is not of the type shown.
    """
    if group is not None:
        from gemmsmith._expert_parallel import Experts, moe_across_ranks

        experts = Experts(w_gate_up, w_down, activation_clamp)
        refusal = None if expert_map is None else RuntimeError(_MAP_WITH_GROUP)
        routing = topk_idx, topk_weights
        return moe_across_ranks("moe", out, x, *routing, experts, group, capacity=max_tokens_per_rank, refusal=refusal)
    if max_tokens_per_rank is not None:
        raise RuntimeError(f"moe: max_tokens_per_rank is {max_tokens_per_rank}, but there is no group. Leave it out.")
    layer = (x, w_gate_up, w_down, topk_idx, topk_weights)
    if out is None:
        return _moe(*layer, activation_clamp=activation_clamp, expert_map=expert_map)
    local_moe(out, *layer, activation_clamp=activation_clamp, expert_map=expert_map)
    return out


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
) -> torch.Tensor:
    out = empty_result("moe", x)
    run_layer = DECLARED["local_moe"].function  # its wrapper would only look at the same tensors again
    run_layer(
        out, x, w_gate_up, w_down, topk_idx, topk_weights, activation_clamp=activation_clamp, expert_map=expert_map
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
) -> None:
    """The layer on one rank, with the options that expert parallelism and Mega MoE need.

    Args:
        interleaved: `w_gate_up` alternates 8 gate rows with 8 up rows. So do scales that have a row for each of its
            rows, but not those of 128x128 blocks.
        shuffled_scales: In each 128 rows of both FP4 weights' scales, row 32q + r has then moved to 4r + q.
        scale_block: 128 or 32, for quantising activations. By default that of a quantised `x`, or else 128.
        ue8m0: Rounds the activations' scales up to powers of two. Blocks of 32, and packed scales of `x`, imply it.
        counts: int32 [E], to which the number of each expert's slots is added.
        expected_m: The rows that an expert usually gets, if that is not an even share of the slots. Only a hint.
        call: The public function's name, for messages.
    """
    operands = (
        *_data_and_scales(call, "x", x),
        *_data_and_scales(call, "w_gate_up", w_gate_up),
        *_data_and_scales(call, "w_down", w_down),
    )
    options = (activation_clamp, scale_block or 0, expected_m, ue8m0, interleaved, shuffled_scales)
    _native.moe(call, out, *operands, topk_idx, topk_weights, expert_map, counts, *options)


@operator(writes="out", public_name="moe")
def combine(out: Tensor, rows: Tensor, positions: Tensor) -> None:
    """Writes to `out[t]` the sum of `rows[positions[t, s]]` over `s`, in order and in FP32. -1 adds nothing."""
    _native.moe_combine(out, rows, positions)


def _data_and_scales(call: str, name: str, operand: Tensor | Pair) -> Any:
    if type(operand) is tuple and len(operand) == 2:
        return operand
    return split_pair(call, name, operand) if isinstance(operand, (tuple, list)) else (operand, None)
