"""Mega MoE's interface over gemmsmith's expert layer. Transfers and products take turns: they do not overlap."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_gemm._mega_buffer import (
    BF16_MMA,
    COLUMNS_PER_WORD,
    FP8_MMA,
    SymmBuffer,
    check_activation,
    get_symm_buffer_for_mega_moe,
)
from deep_gemm._mega_weights import (
    Weights,
    check_matrices,
    transform_weights_for_mega_moe,
    transform_weights_for_mega_moe_sm90,
)
from gemmsmith._arguments import check_flag, check_integer, check_number, split_pair, wrong_type
from gemmsmith._expert_parallel import Experts, moe_across_ranks
from gemmsmith._moe import local_moe
from gemmsmith._quantize_kernels import quantize_into
from gemmsmith._tracing import operator

__all__ = [
    "SymmBuffer",
    "bf16_mega_moe",
    "fp8_fp4_mega_moe",
    "fp8_mega_moe",
    "get_symm_buffer_for_mega_moe",
    "mega_moe_pre_dispatch_sm90",
    "transform_weights_for_mega_moe",
    "transform_weights_for_mega_moe_sm90",
]


class _Form(NamedTuple):
    call: str
    weight_dtypes: Sequence[torch.dtype]
    recipe: tuple[int, int, int] | None = None  # None for BF16
    is_mx: bool = False


_BF16 = _Form("bf16_mega_moe", [torch.bfloat16])
_FP8 = _Form("fp8_mega_moe", [torch.float8_e4m3fn], (128, 128, 128))
_FP4 = _Form("fp8_fp4_mega_moe", [torch.int8, torch.uint8, torch.float4_e2m1fn_x2], (1, 1, 32), is_mx=True)


class _Options(NamedTuple):
    counts: Tensor | None
    recipe: Sequence[int] | None
    activation: str
    activation_clamp: float | None
    fast_math: bool


def fp8_fp4_mega_moe(
    y: Tensor,
    l1_weights: Weights,
    l2_weights: Weights,
    sym_buffer: SymmBuffer,
    cumulative_local_expert_recv_stats: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 32),
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
) -> None:
    """Runs the first `len(y)` MXFP8 tokens of the buffer through MXFP4 experts, together with the other ranks."""
    options = _Options(cumulative_local_expert_recv_stats, recipe, activation, activation_clamp, fast_math)
    _run(_FP4, y, l1_weights, l2_weights, sym_buffer, options)


def bf16_mega_moe(
    y: Tensor,
    l1_weights: Tensor,
    l2_weights: Tensor,
    sym_buffer: SymmBuffer,
    cumulative_local_expert_recv_stats: Tensor | None = None,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
) -> None:
    """Runs the first `len(y)` BF16 tokens of the buffer through BF16 experts, together with the other ranks."""
    options = _Options(cumulative_local_expert_recv_stats, None, activation, activation_clamp, fast_math)
    _run(_BF16, y, l1_weights, l2_weights, sym_buffer, options)


def fp8_mega_moe(
    y: Tensor,
    l1_weights: Weights,
    l2_weights: Weights,
    sym_buffer: SymmBuffer,
    recipe: Sequence[int] = (128, 128, 128),
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
    *,
    cumulative_local_expert_recv_stats: Tensor | None = None,
) -> None:
    """SGLang's Hopper form: FP8 experts in 128x128 blocks, on the tokens that `mega_moe_pre_dispatch_sm90` wrote."""
    options = _Options(cumulative_local_expert_recv_stats, recipe, activation, activation_clamp, fast_math)
    _run(_FP8, y, l1_weights, l2_weights, sym_buffer, options)


@operator(writes="buf_x buf_x_sf buf_topk_idx buf_topk_weights")
def mega_moe_pre_dispatch_sm90(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    buf_x: Tensor,
    buf_x_sf: Tensor,
    buf_topk_idx: Tensor,
    buf_topk_weights: Tensor,
    num_tokens: int,
    group_size: int = COLUMNS_PER_WORD,
    routed_scaling_factor: float = 1.0,
) -> None:
    """Quantises the first `num_tokens` rows of `x` into a buffer's views, and copies their routing.

    The weights are multiplied by the factor, and the slots of all later rows become -1. `buf_x_sf` gets the bits of
    FP32 scales, which only `fp8_mega_moe` understands.
    """
    call = "mega_moe_pre_dispatch_sm90"
    check_integer(call, "num_tokens", num_tokens)
    check_integer(call, "group_size", group_size)
    check_number(call, "routed_scaling_factor", routed_scaling_factor)
    if num_tokens < 0:
        raise RuntimeError(f"{call}: num_tokens is {num_tokens}. Pass 0 or more.")
    if group_size != COLUMNS_PER_WORD:
        raise RuntimeError(f"{call}: group_size is {group_size}, but fp8_mega_moe needs {COLUMNS_PER_WORD}. Pass that.")
    hidden = _check_rows(call, "buf_x", buf_x, [torch.float8_e4m3fn], num_tokens)
    topk = _check_rows(call, "buf_topk_idx", buf_topk_idx, [torch.int64], num_tokens, None, buf_x)
    floats = [torch.float32, torch.bfloat16, torch.float16]
    words = -(-hidden // group_size)
    _check_rows(call, "buf_x_sf", buf_x_sf, [torch.int32, torch.float32], num_tokens, words, buf_x)
    _check_rows(call, "buf_topk_weights", buf_topk_weights, [torch.float32], num_tokens, topk, buf_x)
    _check_rows(call, "x", x, floats, num_tokens, hidden, buf_x)
    _check_rows(call, "topk_idx", topk_idx, [torch.int64, torch.int32], num_tokens, topk, buf_x)
    _check_rows(call, "topk_weights", topk_weights, floats, num_tokens, topk, buf_x)

    quantize_into(
        call, x[:num_tokens], (buf_x[:num_tokens], buf_x_sf[:num_tokens].view(torch.float32)), (1, group_size), False
    )
    buf_topk_idx[:num_tokens] = topk_idx[:num_tokens]
    buf_topk_idx[num_tokens:].fill_(-1)
    torch.mul(topk_weights[:num_tokens].detach().float(), routed_scaling_factor, out=buf_topk_weights[:num_tokens])


def _run(form: _Form, y: Tensor, l1: Any, l2: Any, buffer: SymmBuffer, options: _Options) -> None:
    if not isinstance(buffer, SymmBuffer):
        raise wrong_type(form.call, "sym_buffer", buffer, "a SymmBuffer")
    if buffer.buffer is None:
        raise RuntimeError(f"{form.call}: sym_buffer has been destroyed. Make a new one.")
    is_alone = buffer.group.size() == 1
    refusal: Exception | None = None
    try:
        _check(form, y, l1, l2, buffer, options)
    except (RuntimeError, TypeError) as error:
        if is_alone:
            raise
        refusal = error

    rows = slice(0 if refusal else len(y))
    x: Tensor | tuple[Tensor, Tensor] = buffer.x[rows]
    if buffer.x_sf is not None:
        x = buffer.x[rows], buffer.x_sf[rows].view(torch.int32 if form.is_mx else torch.float32)
    routing = buffer.topk_idx[rows], buffer.topk_weights[rows]
    scale_block = None if form.recipe is None else form.recipe[2]
    experts = Experts(
        l1,
        l2,
        options.activation_clamp,
        interleaved=True,
        shuffled_scales=form.is_mx,
        scale_block=scale_block,
        counts=options.counts,
    )

    if is_alone:
        local_moe(y, x, topk_idx=routing[0], topk_weights=routing[1], call=form.call, **experts.keywords())
    else:
        moe_across_ranks(
            form.call,
            y,
            x,
            *routing,
            experts,
            buffer.group,
            capacity=buffer.num_max_tokens_per_rank,
            pads_only_in_graphs=True,
            sum_dtype=torch.float32,  # y is rounded once, as on one rank
            refusal=refusal,
        )
    if os.environ.get("DG_COMM_KERNEL_DEBUG", "") not in ("", "0"):
        buffer.buffer.zero_()


def _check(form: _Form, y: Tensor, l1: Any, l2: Any, buffer: SymmBuffer, options: _Options) -> None:
    """That the arguments suit the buffer and the form. The layer checks the rest."""
    call = form.call
    check_activation(call, options.activation)
    check_flag(call, "fast_math", options.fast_math)
    recipe = tuple(options.recipe) if isinstance(options.recipe, list) else options.recipe
    if recipe != form.recipe:
        raise RuntimeError(f"{call}: recipe is {options.recipe!r}. Use {form.recipe}, which is the only one.")
    if (buffer.x_sf is None) != (form.recipe is None):
        needed = BF16_MMA if form.recipe is None else FP8_MMA
        raise RuntimeError(f"{call}: sym_buffer holds {buffer.x.dtype} tokens. Make it with mma_type={needed!r}.")
    _check_rows(call, "y", y, [torch.bfloat16], 0, buffer.hidden, buffer.x)
    if len(y) > buffer.num_max_tokens_per_rank:
        raise RuntimeError(
            f"{call}: y has {len(y)} rows, but sym_buffer holds {buffer.num_max_tokens_per_rank} tokens. Make it with "
            "a greater num_max_tokens_per_rank."
        )

    experts = buffer.num_experts // buffer.group.size()
    per_element = 2 if form.is_mx else 1
    for name, weights, shape in [
        ("l1_weights", l1, [experts, 2 * buffer.intermediate_hidden, buffer.hidden // per_element]),
        ("l2_weights", l2, [experts, buffer.hidden, buffer.intermediate_hidden // per_element]),
    ]:
        data = weights
        if form.recipe is not None:
            data = split_pair(call, name, weights)[0]
        check_matrices(call, name, data)
        if data.dtype not in form.weight_dtypes or list(data.shape) != shape:
            raise RuntimeError(
                f"{call}: {name} is {data.dtype} of shape {list(data.shape)}, but sym_buffer needs this rank's experts "
                f"as {form.weight_dtypes[0]} of shape {shape}."
            )


def _check_rows(
    call: str,
    name: str,
    tensor: object,
    dtypes: Sequence[torch.dtype],
    least_rows: int,
    columns: int | None = None,
    buffer: Tensor | None = None,
) -> int:
    """The number of columns, of a matrix that must lie on `buffer`'s device."""
    if not isinstance(tensor, Tensor):
        raise wrong_type(call, name, tensor, "a PyTorch tensor")
    if tensor.dtype not in dtypes:
        raise RuntimeError(f"{call}: {name} has dtype {tensor.dtype}. Use {' or '.join(map(str, dtypes))}.")
    if tensor.dim() != 2 or len(tensor) < least_rows or columns not in (None, tensor.shape[1]):
        rows = f"{least_rows} or more" if least_rows else "tokens"
        raise RuntimeError(f"{call}: {name} has shape {list(tensor.shape)}. Make it [{rows}, {columns or 'columns'}].")
    if buffer is not None and tensor.device != buffer.device:
        raise RuntimeError(
            f"{call}: {name} is on {tensor.device}, but the buffer is on {buffer.device}. Move it there."
        )
    return tensor.shape[1]
