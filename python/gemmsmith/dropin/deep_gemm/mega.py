"""Mega MoE's interface over gemmsmith's expert layer. Its transfers and GEMMs do not overlap."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_gemm._batch_invariance import follow_servers
from deep_gemm._mega_buffer import (
    BF16_MMA,
    FP8_MMA,
    SymmBuffer,
    check_activation,
    get_block_m_for_mega_moe,
    get_symm_buffer_for_mega_moe,
    get_symm_buffer_for_sm90_mega_moe,
)
from deep_gemm._mega_tokens import check_rows, mega_moe_pre_dispatch_sm90
from deep_gemm._mega_weights import (
    Weights,
    relayout_fp4_weights_for_sm90_mega_moe,
    requantize_fp8_weights_for_sm90_mega_moe,
    transform_fp4_sf_for_sm90_mega_moe,
    transform_fp8_block_sf_for_sm90_mega_moe,
    transform_weights_for_mega_moe,
    transform_weights_for_mega_moe_sm90,
    with_gate_blocks_first,
)
from gemmsmith._distributed.expert_parallel import Experts, moe_across_ranks
from gemmsmith._ffi.arguments import split_pair, to_flag, wrong_type
from gemmsmith._ops.formats import is_prepacked
from gemmsmith._ops.moe import local_moe

__all__ = [
    "SymmBuffer",
    "bf16_mega_moe",
    "fp8_fp4_mega_moe",
    "fp8_mega_moe",
    "get_block_m_for_mega_moe",
    "get_symm_buffer_for_mega_moe",
    "get_symm_buffer_for_sm90_mega_moe",
    "mega_moe_pre_dispatch_sm90",
    "relayout_fp4_weights_for_sm90_mega_moe",
    "requantize_fp8_weights_for_sm90_mega_moe",
    "transform_fp4_sf_for_sm90_mega_moe",
    "transform_fp8_block_sf_for_sm90_mega_moe",
    "transform_weights_for_mega_moe",
    "transform_weights_for_mega_moe_sm90",
]

_FP4_DTYPES = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2, torch.int32)  # the last is from `pack_weight`
_HINTS = ("global_num_tokens", "num_tokens_bound", "num_tokens_for_block_m")
_FACTORS = ("activation_alpha", "activation_beta")
_GPT_OSS_ALPHA = 1.702


class _Form(NamedTuple):
    """How the tokens and the weights are stored."""

    call: str
    weight_dtypes: Sequence[torch.dtype]  # of the routed experts. A shared one has the last
    recipe: tuple[int, int, int] | None = None
    token_block: int | None = None  # 32 for packed UE8M0 scales, 128 for FP32 ones, and None for BF16
    has_shuffled_scales: bool = False  # which each row of the weights then has
    alternates_blocks: bool = False  # see `transform_fp8_block_sf_for_sm90_mega_moe`


_MX_DTYPES = (*_FP4_DTYPES, torch.float8_e4m3fn)
_BF16 = _Form("bf16_mega_moe", [torch.bfloat16])
_MX = _Form("fp8_fp4_mega_moe", _MX_DTYPES, (1, 1, 32), 32, has_shuffled_scales=True)
_VLLM_HOPPER_MX = _Form("fp8_fp4_mega_moe", _MX_DTYPES, (1, 1, 32), 128, has_shuffled_scales=True)
_VLLM_HOPPER_BLOCKS = _Form("fp8_fp4_mega_moe", [torch.float8_e4m3fn], (1, 1, 32), 128, alternates_blocks=True)
_SGLANG_HOPPER = _Form("fp8_mega_moe", [torch.float8_e4m3fn], (128, 128, 128), 128)


class _Options(NamedTuple):
    shared_l1: Any
    shared_l2: Any
    counts: Tensor | None
    recipe: Sequence[int] | None
    activation: str
    activation_clamp: float | None
    fast_math: bool
    hints: dict[str, Any]


def fp8_fp4_mega_moe(
    y: Tensor,
    l1_weights: Weights,
    l2_weights: Weights,
    sym_buffer: SymmBuffer,
    shared_l1_weights: Weights | None = None,
    shared_l2_weights: Weights | None = None,
    cumulative_local_expert_recv_stats: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
    *,
    num_tokens_for_block_m: int | None = None,
    **hints: Any,
) -> None:
    """Runs the first `len(y)` FP8 tokens of the buffer through quantised experts, together with the other ranks.

    The tokens are MXFP8, and the experts as `transform_weights_for_mega_moe` gives them. In vLLM's Hopper form the
    tokens have an FP32 scale for each 128 columns instead. Nothing in the buffer shows that, so the form is known by
    its call: the weights are in 128x128 blocks, or `num_tokens_for_block_m` is given without `recipe`, on any device
    but Blackwell.
    """
    form = _MX
    if _is_in_blocks(l1_weights):
        form = _VLLM_HOPPER_BLOCKS
    elif num_tokens_for_block_m is not None and recipe is None and not getattr(sym_buffer, "_is_on_blackwell", False):
        form = _VLLM_HOPPER_MX
    recipe = form.recipe if recipe is None else recipe
    shared, counts = (shared_l1_weights, shared_l2_weights), cumulative_local_expert_recv_stats
    options = _Options(*shared, counts, recipe, activation, activation_clamp, fast_math, hints)
    _run(form, y, l1_weights, l2_weights, sym_buffer, options)


# `num_tokens_for_block_m` must stay among the hints. If vLLM saw it in this signature, it would pass it to
# `fp8_fp4_mega_moe` with MXFP8 tokens too.
def bf16_mega_moe(
    y: Tensor,
    l1_weights: Tensor,
    l2_weights: Tensor,
    sym_buffer: SymmBuffer,
    shared_l1_weights: Tensor | None = None,
    shared_l2_weights: Tensor | None = None,
    cumulative_local_expert_recv_stats: Tensor | None = None,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
    **hints: Any,
) -> None:
    """Runs the first `len(y)` BF16 tokens of the buffer through BF16 experts, together with the other ranks."""
    shared, counts = (shared_l1_weights, shared_l2_weights), cumulative_local_expert_recv_stats
    options = _Options(*shared, counts, None, activation, activation_clamp, fast_math, hints)
    _run(_BF16, y, l1_weights, l2_weights, sym_buffer, options)


def fp8_mega_moe(
    y: Tensor,
    l1_weights: Weights,
    l2_weights: Weights,
    sym_buffer: SymmBuffer,
    cumulative_local_expert_recv_stats: Tensor | None = None,
    recipe: Sequence[int] = (128, 128, 128),
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
    num_tokens_bound: int | None = None,
    **hints: Any,
) -> None:
    """SGLang's Hopper form: FP8 experts, on the tokens that `mega_moe_pre_dispatch_sm90` wrote."""
    counts = cumulative_local_expert_recv_stats
    options = _Options(None, None, counts, recipe, activation, activation_clamp, fast_math, hints)
    _run(_SGLANG_HOPPER, y, l1_weights, l2_weights, sym_buffer, options)


def _is_in_blocks(weights: Any) -> bool:
    if not isinstance(weights, (tuple, list)) or [getattr(part, "ndim", 0) >= 2 for part in weights] != [True, True]:
        return False
    return bool(weights[0].dtype == torch.float8_e4m3fn and weights[1].shape[-2] != weights[0].shape[-2])


def _run(form: _Form, y: Tensor, l1: Any, l2: Any, buffer: SymmBuffer, options: _Options) -> None:
    if not isinstance(buffer, SymmBuffer):
        raise wrong_type(form.call, "sym_buffer", buffer, "a SymmBuffer")
    if buffer.buffer is None:
        raise RuntimeError(f"{form.call}: sym_buffer has been destroyed. Make a new one.")
    follow_servers()
    is_alone = buffer.group.size() == 1
    refusal: Exception | None = None
    experts, shared = Experts(l1, l2, None), None
    try:
        _check(form, y, buffer, options)
        experts = _checked_experts(form, "", l1, l2, buffer, options)
        shared = _run_shared_expert(form, y, buffer, options)
    except (RuntimeError, TypeError) as error:
        if is_alone:
            raise
        refusal = error

    count = 0 if refusal else len(y)
    x, topk_idx, topk_weights = _tokens(form, buffer, count), buffer.topk_idx[:count], buffer.topk_weights[:count]
    out = y if shared is None else y.new_empty(y.shape, dtype=torch.float32)  # y is rounded once
    if is_alone:
        local_moe(out, x, topk_idx=topk_idx, topk_weights=topk_weights, call=form.call, **experts.keywords())
    else:
        moe_across_ranks(
            form.call,
            out,
            x,
            topk_idx,
            topk_weights,
            experts,
            buffer.group,
            capacity=buffer.num_max_tokens_per_rank,
            pads_only_in_graphs=True,
            sum_dtype=torch.float32,
            refusal=refusal,
        )
    if shared is not None:
        torch.add(out, shared, out=y)
    if os.environ.get("DG_COMM_KERNEL_DEBUG", "") not in ("", "0"):
        buffer.buffer.zero_()


def _run_shared_expert(form: _Form, y: Tensor, buffer: SymmBuffer, options: _Options) -> Tensor | None:
    """The shared expert's result for this rank's tokens, or None if the layer has no shared expert."""
    if options.shared_l1 is None and options.shared_l2 is None:
        return None
    if options.shared_l1 is None or options.shared_l2 is None:
        raise RuntimeError(
            f"{form.call}: only one of shared_l1_weights and shared_l2_weights was given. Pass both or neither. "
            "cumulative_local_expert_recv_stats comes after them."
        )
    if not buffer.num_shared_experts:
        raise RuntimeError(f"{form.call}: shared_l1_weights was given. Make sym_buffer with num_shared_experts=.")
    expert = _checked_experts(form, "shared_", options.shared_l1, options.shared_l2, buffer, options)
    count = len(y)
    out = y.new_empty(y.shape)
    local_moe(
        out,
        _tokens(form, buffer, count),
        topk_idx=buffer._shared_idx[:count],
        topk_weights=buffer._shared_weights[:count],
        call=form.call,
        **expert.keywords(),
    )
    return out


def _tokens(form: _Form, buffer: SymmBuffer, count: int) -> Tensor | tuple[Tensor, Tensor]:
    if buffer.x_sf is None:
        return buffer.x[:count]
    return buffer.x[:count], buffer.x_sf[:count].view(torch.int32 if form.token_block == 32 else torch.float32)


def _check(form: _Form, y: Tensor, buffer: SymmBuffer, options: _Options) -> None:
    """Checks that the arguments suit the buffer and the form. The layer checks the rest."""
    call = form.call
    check_activation(call, options.activation)
    to_flag(call, "fast_math", options.fast_math)
    for name in options.hints:
        if name not in _HINTS and name not in _FACTORS:
            raise TypeError(f"{call}: gemmsmith's Mega MoE has no argument {name}. Leave it out.")
    recipe = tuple(options.recipe) if isinstance(options.recipe, list) else options.recipe
    if recipe != form.recipe:
        raise RuntimeError(f"{call}: recipe is {options.recipe!r}. Use {form.recipe}, which is the only one.")
    if (buffer.x_sf is None) != (form.token_block is None):
        needed = BF16_MMA if form.token_block is None else FP8_MMA
        raise RuntimeError(f"{call}: sym_buffer holds {buffer.x.dtype} tokens. Make it with mma_type={needed!r}.")
    check_rows(call, "y", y, [torch.bfloat16], 0, buffer.hidden, buffer.x)
    if len(y) > buffer.num_max_tokens_per_rank:
        raise RuntimeError(
            f"{call}: y has {len(y)} rows, but sym_buffer holds {buffer.num_max_tokens_per_rank} tokens. Make it with "
            "a greater num_max_tokens_per_rank."
        )


def _checked_experts(form: _Form, prefix: str, l1: Any, l2: Any, buffer: SymmBuffer, options: _Options) -> Experts:
    """Both layers as `local_moe` takes them. `prefix` is "shared_" for the shared expert, whose matrices are 2-D."""
    experts = [] if prefix else [buffer.num_experts // buffer.group.size()]
    width = buffer.intermediate_hidden * (buffer.num_shared_experts if prefix else 1)
    dtypes = form.weight_dtypes[-1:] if prefix else form.weight_dtypes
    has_up = options.activation != "relu2"
    l1 = _checked_layer(form, f"{prefix}l1_weights", l1, dtypes, [*experts, (1 + has_up) * width, buffer.hidden])
    l2 = _checked_layer(form, f"{prefix}l2_weights", l2, dtypes, [*experts, buffer.hidden, width])
    if form.alternates_blocks and has_up:
        l1 = l1[0], with_gate_blocks_first(l1[1])
    return Experts(
        l1,
        l2,
        options.activation_clamp,
        interleaved=has_up,
        shuffled_scales=form.has_shuffled_scales,
        scale_block=form.token_block,
        counts=None if prefix else options.counts,
        **_gate_keywords(options),
    )


def _gate_keywords(options: _Options) -> dict[str, Any]:
    """The activation as `local_moe` spells it.

    vLLM leaves out an alpha of 1 and a beta of 0. SGLang leaves out both, and means those of Kimi K3 or of gpt-oss. So
    a bare "situ" depends on which of them calls. SGLang may import vLLM, but not the other way round.
    """
    name = options.activation
    alpha, beta = [options.hints.get(factor) for factor in _FACTORS]
    is_vllm = "vllm" in sys.modules and "sglang" not in sys.modules
    if name == "swigluoai":
        name, alpha, beta = "swiglu", _GPT_OSS_ALPHA if alpha is None else alpha, 1.0 if beta is None else beta
    elif name == "situ" and (is_vllm or alpha is not None or beta is not None):
        alpha, beta = 1.0 if alpha is None else alpha, 0.0 if beta is None else beta
    elif name == "relu2":
        alpha, beta = None if alpha == 1 else alpha, None if beta == 0 else beta
    return {"activation": name, "activation_alpha": alpha, "activation_beta": beta}


def _checked_layer(form: _Form, name: str, weights: Any, dtypes: Sequence[torch.dtype], shape: list[int]) -> Any:
    call = form.call
    parts = [weights] if form.token_block is None else split_pair(call, name, weights)
    for part in parts:
        if not isinstance(part, Tensor):
            raise wrong_type(call, name, part, "made of PyTorch tensors")
    # `localize` puts a dimension for its one domain in front.
    data, *scales = (part[0] if part.dim() == len(shape) + 1 and len(part) == 1 else part for part in parts)
    dtype = data.dtype if data.dtype in dtypes else dtypes[0]
    stored = [*shape[:-1], shape[-1] // (2 * dtype.itemsize)] if dtype in _FP4_DTYPES else shape
    if data.dtype != dtype or list(data.shape) != stored:
        raise RuntimeError(
            f"{call}: {name} is {data.dtype} of shape {list(data.shape)}, but sym_buffer needs {dtype} of shape "
            f"{stored} on this rank."
        )
    rows = [*shape[:-2], shape[-2] // (1 if form.has_shuffled_scales else 128)]
    has_float_rows = len(scales) > 0 and scales[0].dtype == torch.float32 and list(scales[0].shape[:-1]) == shape[:-1]
    is_other_form = is_prepacked(data) or (form is _SGLANG_HOPPER and has_float_rows)  # which the layer checks
    if scales and list(scales[0].shape[:-1]) != rows and not is_other_form:
        raise RuntimeError(
            f"{call}: {name} has scales of shape {list(scales[0].shape)}, but their first sizes must be {rows}. Pass "
            f"scales for {'each row' if form.has_shuffled_scales else '128x128 blocks'}."
        )
    stacked = [part[None] if part.dim() == 2 else part for part in (data, *scales)]
    return tuple(stacked) if scales else stacked[0]
