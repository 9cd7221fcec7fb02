"""The public mixture-of-experts layer, which runs on one rank or across a process group."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gemmsmith._ffi.arguments import Pair, Tensor
from gemmsmith._ops.formats import with_flat_blocks
from gemmsmith._ops.moe import _moe, local_moe

if TYPE_CHECKING:
    import torch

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
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alternating_rows: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    out: torch.Tensor | None = None,
    group: torch.distributed.ProcessGroup | None = None,
    max_tokens_per_rank: int | None = None,
) -> torch.Tensor:
    """Sends each token through its experts, `w_down @ (activation(gate, up) * weight)`, and adds up the results.

    It runs on the tensors' device. On a GPU it is queued on the current stream with no synchronisation, and may be
    captured in a CUDA graph. The result is repeatable.

    It is differentiable in `x`, `topk_weights` and bfloat16 weights, once and in reverse mode. With `out`, a
    quantised `x` or a bias that learns, a backward pass raises. With `group`, only (clamped) SwiGLU has one.

    Args:
        x: [T, H] in bfloat16. With quantised weights it may be a `(data, scales)` pair in blocks of 1x128 or 1x32.
        w_gate_up: [E, 2I, H], each expert's gate rows and then its up rows. It is bfloat16, or a pair in any format of
            `linear`'s. FP8 scales that span H are per channel ([E, 2I, 1] or [E, 2I]), per expert ([E, 1, 1] or [E]) or
            for each expert's gate and up ([E, 2]). The last, and BF16 or FP16 scales, cost a conversion in each call.
            MXFP4 data may have a dimension for the 16 bytes of each block, as gpt-oss stores it.
        w_down: [E, H, I], quantised if `w_gate_up` is.
        topk_idx: [T, top-k] in int32 or int64. A slot that names no expert, as -1 does, adds nothing.
        topk_weights: [T, top-k] in float32, bfloat16 or float16.
        activation: "swiglu", "geglu", "geglu_tanh", "situ" or "relu2", as in `mlp`. With the last, 2I is only I.
        activation_clamp: Holds gate at or below it, and up within it on both sides.
        activation_alpha: As in `mlp`.
        activation_beta: As in `mlp`.
        alternating_rows: `w_gate_up` is interleaved as in gpt-oss: its even rows are gate, and its odd rows up.
        gate_up_bias: [E, 2I] in bfloat16, float16 or float32, in the order of the weight's rows.
        down_bias: [E, H], likewise. Each slot adds it times the slot's weight.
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
    w_gate_up, w_down = with_flat_blocks(w_gate_up), with_flat_blocks(w_down)
    options: dict[str, Any] = {
        "activation_clamp": activation_clamp,
        "activation": activation,
        "activation_alpha": activation_alpha,
        "activation_beta": activation_beta,
        "alternating_rows": alternating_rows,
        "gate_up_bias": gate_up_bias,
        "down_bias": down_bias,
    }
    if group is not None:
        from gemmsmith._distributed.expert_parallel import Experts, moe_across_ranks
        from gemmsmith._distributed.gradients import differentiable_moe, wants_gradients

        experts = Experts(w_gate_up, w_down, **options)
        refusal = None if expert_map is None else RuntimeError(_MAP_WITH_GROUP)
        routing = topk_idx, topk_weights
        if out is None and refusal is None and wants_gradients(x, topk_weights, experts):
            return differentiable_moe(x, *routing, experts, group, max_tokens_per_rank)
        return moe_across_ranks("moe", out, x, *routing, experts, group, capacity=max_tokens_per_rank, refusal=refusal)
    if max_tokens_per_rank is not None:
        raise RuntimeError(f"moe: max_tokens_per_rank is {max_tokens_per_rank}, but there is no group. Leave it out.")
    layer = (x, w_gate_up, w_down, topk_idx, topk_weights)
    if out is None:
        return _moe(*layer, expert_map=expert_map, **options)
    local_moe(out, *layer, expert_map=expert_map, **options)
    return out
