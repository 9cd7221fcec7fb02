"""SGLang's block-FP8 experts, where it would run them on Triton. `torch.compile` traces `run`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.runtime_context import get_parallel

from gemmsmith._ops.moe import local_moe
from gemmsmith.plugins.sglang._weights import blocks, weight_refusal


def _defaults(options: Any, *, but: str) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(options) if field.name not in but.split()}


# Every option that is not named here must have its default, so one that a later SGLang adds is never ignored. Those
# named are followed below, or leave the result as it is: `inplace` only permits overwriting the input, and
# `gate_up_interleaved` is read only with `gemm1_alpha`.
_CONFIG_DEFAULTS = _defaults(
    MoeRunnerConfig,
    but="""num_experts num_local_experts hidden_size intermediate_size_per_partition layer_id top_k
    num_fused_shared_experts params_dtype routing_method_type runner_backend inplace routed_scaling_factor swiglu_limit
    gate_up_interleaved layer""",
)
_WEIGHT_DEFAULTS = _defaults(TritonMoeQuantInfo, but="w13_weight w2_weight w13_scale w2_scale use_fp8_w8a8 block_shape")


def build(original: Callable[..., None], runner: Any, *arguments: Any, **keywords: Any) -> None:
    """Notes what the settings say while they are this model's: a draft model has its own."""
    original(runner, *arguments, **keywords)
    runner.gemmsmith_refusal = settings_refusal()


def settings_refusal() -> str | None:
    if not (backend := get_moe_runner_backend()).is_auto():
        return f"--moe-runner-backend is {backend.value}"
    if not (dispatcher := get_moe_a2a_backend()).is_none():
        return f"--moe-a2a-backend is {dispatcher.value}"
    return None


def refusal(runner: Any, weights: Any) -> str | None:
    """Why a layer stays with SGLang. None if it is ours."""
    reason: str | None = runner.gemmsmith_refusal
    if reason:
        return reason
    if runner.lora_enabled:
        return "LoRA"
    if not runner.runner_backend.is_triton() or type(weights) is not TritonMoeQuantInfo:
        return f"SGLang chose {runner.runner_backend.value}"
    return (
        weight_refusal(weights.w13_weight, weights.w13_scale, weights.block_shape)
        or weight_refusal(weights.w2_weight, weights.w2_scale, weights.block_shape)
        or _changed_option(weights, _WEIGHT_DEFAULTS)
        or _changed_option(runner.config, _CONFIG_DEFAULTS)
        or (None if runner.config.params_dtype == torch.bfloat16 else "the model is not BF16")
    )


def _changed_option(options: Any, defaults: dict[str, Any]) -> str | None:
    for name, default in defaults.items():
        value = getattr(options, name)
        if isinstance(value, torch.Tensor):
            return f"{name} is set"
        if value != default:
            return f"{name} is {value}"
    return None


def run(original: Callable[..., Any], runner: Any, dispatch_output: Any, quant_info: Any, lora_info: Any = None) -> Any:
    tokens = None if refusal(runner, quant_info) else _tokens(dispatch_output)
    if tokens is None:
        return original(runner, dispatch_output, quant_info, lora_info)

    config, routing = runner.config, dispatch_output.topk_output
    topk_weights = routing.topk_weights
    if config.routed_scaling_factor not in (None, 1):
        topk_weights = topk_weights.float() * config.routed_scaling_factor
    # The all-reduce that follows is faster from NCCL's symmetric pool.
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        result = torch.empty_like(dispatch_output.hidden_states)
    # The dispatcher has numbered this rank's experts from 0, and put -1 for the others and for padding. The planner
    # would take all slots to be this rank's.
    expected_rows = (routing.topk_ids.numel() + config.num_experts - 1) // config.num_experts
    local_moe(
        result,
        tokens,
        (quant_info.w13_weight, quant_info.w13_scale),
        (quant_info.w2_weight, quant_info.w2_scale),
        routing.topk_ids,
        topk_weights,
        activation_clamp=config.swiglu_limit,
        expected_m=expected_rows,
    )
    return StandardCombineInput(hidden_states=result)


def _tokens(dispatched: Any) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None:
    """The tokens as `moe` takes them. None if they, or their routing, have another form."""
    if (
        type(dispatched) is not StandardDispatchOutput
        or not TopKOutputChecker.format_is_standard(dispatched.topk_output)
        or dispatched.hidden_states_scale is not None
        or dispatched.hidden_states.dtype != torch.bfloat16
    ):
        return None
    tokens: torch.Tensor = dispatched.hidden_states
    pair = dispatched.hidden_states_pre_quant
    if pair is None:
        return tokens
    # Beside a quantised pair, the BF16 tokens may be uninitialised. The pair's rows may be padded.
    count, hidden = tokens.shape
    if type(pair) is not tuple or pair[1].dtype != torch.float32 or pair[1].shape[1:] != (blocks(hidden),):
        return None
    return pair[0][:count], pair[1][:count]
