"""SGLang's FP8 and MXFP4 experts, where it would run them on Triton. `torch.compile` traces `run`."""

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
from gemmsmith.plugins.sglang._weights import SMALL_BLOCK, blocks, is_mxfp4, weight_refusal


def _defaults(options: Any, *, but: str) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(options) if field.name not in but.split()}


# Every option that is not named here must have its default, so one that a later SGLang adds is never ignored. Those
# named are followed below, or leave the result as it is: `inplace` only permits overwriting the input.
_CONFIG_DEFAULTS = _defaults(
    MoeRunnerConfig,
    but="""num_experts num_local_experts hidden_size intermediate_size_per_partition layer_id top_k
    num_fused_shared_experts params_dtype routing_method_type runner_backend inplace routed_scaling_factor swiglu_limit
    activation is_gated gate_up_interleaved gemm1_alpha gemm1_beta gemm1_clamp_limit layer""",
)
# A checkpoint's static scales for activations are not needed: `moe` finds one for each block of them.
_WEIGHT_DEFAULTS = _defaults(
    TritonMoeQuantInfo,
    but="w13_weight w2_weight w13_scale w2_scale use_fp8_w8a8 block_shape b13 b2 per_channel_quant a13_scale a2_scale",
)
_GEGLUS = {"gelu": "geglu", "gelu_tanh": "geglu_tanh"}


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
        _format_refusal(weights)
        or _changed_option(weights, _WEIGHT_DEFAULTS)
        or _changed_option(runner.config, _CONFIG_DEFAULTS)
        or (_other_activation(runner.config) if _activation(runner.config) is None else None)
        or (None if runner.config.params_dtype == torch.bfloat16 else "the model is not BF16")
    )


def _format_refusal(weights: Any) -> str | None:
    if is_mxfp4(weights.w13_weight) and weights.w13_scale is not None:
        return None  # integer weights are refused by the option that names them
    block = weights.block_shape
    return weight_refusal(weights.w13_weight, weights.w13_scale, block) or weight_refusal(
        weights.w2_weight, weights.w2_scale, block
    )


def _activation(config: Any) -> dict[str, Any] | None:
    """The keywords of `moe` for what SGLang's Triton runner would compute. None if `moe` has no such activation."""
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    if (
        config.is_gated
        and name == "silu"
        and alpha is not None
        and limit is not None
        and config.gemm1_beta in (None, 1)
    ):
        numbers = {"activation_clamp": limit, "activation_alpha": alpha, "activation_beta": 1.0}
        return {"alternating_rows": config.gate_up_interleaved, **numbers}
    if config.gemm1_beta is not None:
        return None
    if config.is_gated and name == "situ":
        return {"activation": "situ", "activation_alpha": alpha, "activation_beta": limit or 0.0}
    if alpha is not None or limit is not None:  # alone, that limit comes after SiLU, and is a soft one for ReLU
        return None
    if not config.is_gated:
        return {"activation": "relu2"} if name == "relu2" else None
    if name == "silu":
        return {"activation_clamp": config.swiglu_limit}
    return {"activation": _GEGLUS[name]} if name in _GEGLUS else None


def _other_activation(config: Any) -> str:
    numbers = {"gemm1_alpha": None, "gemm1_beta": None, "gemm1_clamp_limit": None}
    reason = f"its activation is {'' if config.is_gated else 'ungated '}{config.activation}"
    changed = _changed_option(config, numbers)
    return f"{reason}, and {changed}" if changed else reason


def _changed_option(options: Any, defaults: dict[str, Any]) -> str | None:
    for name, default in defaults.items():
        value = getattr(options, name)
        if isinstance(value, torch.Tensor):
            return f"{name} is set"
        if value != default:
            return f"{name} is {value}"
    return None


def run(original: Callable[..., Any], runner: Any, dispatch_output: Any, quant_info: Any, lora_info: Any = None) -> Any:
    if refusal(runner, quant_info):
        return original(runner, dispatch_output, quant_info, lora_info)
    tokens = _tokens(dispatch_output)
    if tokens is None and is_mxfp4(quant_info.w13_weight):  # which Triton cannot read
        raise RuntimeError(
            "gemmsmith: this model gives its MXFP4 experts their tokens or routing in a form that gemmsmith.moe does "
            "not take. Pass --moe-runner-backend marlin."
        )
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
        expected_m=expected_rows,
        gate_up_bias=quant_info.b13,
        down_bias=quant_info.b2,
        **_activation(config) or {},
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
    if type(pair) is not tuple or pair[1].dtype != torch.float32:
        return None
    if pair[1].shape[1:] not in ((blocks(hidden),), (blocks(hidden, SMALL_BLOCK),)):
        return None
    return pair[0][:count], pair[1][:count]
