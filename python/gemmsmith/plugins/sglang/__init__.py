"""SGLang's plug-in.

It wraps the functions that SGLang has already chosen for a layer, and replaces no class, parameter or loader. So the
weights stay as the checkpoint has them, updates in place are seen, and any call can be handed back to SGLang. MXFP4
experts are the exception: they are packed, as SGLang's own kernels for them would do.
"""

import inspect
import logging
import multiprocessing
import pkgutil
from collections.abc import Callable
from typing import Any

import gemmsmith
from gemmsmith.plugins import _common

TESTED_VERSION = "1.0.1"

_FP8 = "sglang.srt.layers.quantization.fp8_utils"
_MOE = "sglang.srt.layers.moe"
_OPERANDS = ("input", "weight", "block_size", "weight_scale", "input_scale", "bias")

# What `--fp8-gemm-backend auto` may choose on Hopper. Models compare a layer's function with these to turn their fused
# kernels on, so wrapping the dispatcher that returns them would turn those off.
_LINEARS = {
    f"{_FP8}:deepgemm_w8a8_block_fp8_linear_with_fallback": (*_OPERANDS, "act_scale_ue8m0", "weight_bf16", "output"),
    f"{_FP8}:flashinfer_deepgemm_w8a8_block_fp8_linear_with_fallback": _OPERANDS,
    f"{_FP8}:triton_w8a8_block_fp8_linear": (*_OPERANDS, "act_scale_ue8m0", "weight_bf16"),
}
_MXFP8_LINEAR = f"{_FP8}:deepgemm_w8a8_mxfp8_linear_with_fallback"
_WHOLE_LINEAR = f"{_FP8}:apply_fp8_linear"  # with a scale for each channel or tensor
_MODEL_DEFAULTS = "sglang.srt.arg_groups.overrides:collect_model_override_declarations"
_FINISH_FP8 = "sglang.srt.layers.quantization.fp8:Fp8MoEMethod.process_weights_after_loading"
_FINISH_MXFP4 = "sglang.srt.layers.quantization.mxfp4:Mxfp4MoEMethod.process_weights_after_loading"
_APPLY_MXFP4 = "sglang.srt.layers.quantization.mxfp4:Mxfp4MoEMethod.apply"
_BUILD_EXPERTS = f"{_MOE}.moe_runner.runner:MoeRunner.__init__"
_RUN_EXPERTS = f"{_MOE}.moe_runner.runner:MoeRunner.run"
_BATCH_INVARIANCE = "sglang.srt.batch_invariant_ops.batch_invariant_ops:enable_batch_invariant_mode"
# It runs once for each model, after the weights and adapters are loaded.
_MODEL_READY = "sglang.srt.model_executor.model_runner:ModelRunner.maybe_enable_batch_invariant_mode"

HOOKS: dict[str, tuple[str, ...]] = {
    **_LINEARS,
    _MXFP8_LINEAR: ("input", "weight", "weight_scale", "input_scale", "bias", "weight_scale_swizzled"),
    _WHOLE_LINEAR: (
        *("input", "weight", "weight_scale", "input_scale", "input_scale_ub", "bias", "cutlass_fp8_supported"),
        *("use_per_token_if_dynamic", "pad_output", "compressed_tensor_quant", "pre_quant_output_dtype"),
    ),
    _MODEL_DEFAULTS: ("architecture", "server_args", "hf_config"),
    _FINISH_FP8: ("self", "layer"),
    _FINISH_MXFP4: ("self", "layer"),
    _APPLY_MXFP4: ("self", "layer", "dispatch_output"),
    _BUILD_EXPERTS: ("self", "runner_backend", "config", "lora_enabled"),
    _RUN_EXPERTS: ("self", "dispatch_output", "quant_info", "lora_info"),
    _BATCH_INVARIANCE: (),
    f"{_FP8}:get_fp8_gemm_runner_backend": (),
    f"{_FP8}:Fp8GemmRunnerBackend.is_auto": (),
    f"{_MOE}.moe_runner.base:MoeRunnerConfig.routed_scaling_factor": (),
    f"{_MOE}.moe_runner.base:MoeRunnerConfig.swiglu_limit": (),
    f"{_MOE}.moe_runner.base:MoeRunnerConfig.activation": (),
    f"{_MOE}.moe_runner.base:MoeRunnerConfig.is_gated": (),
    f"{_MOE}.moe_runner.base:MoeRunnerConfig.gate_up_interleaved": (),
    f"{_MOE}.moe_runner.base:MoeRunnerConfig.gemm1_alpha": (),
    f"{_MOE}.moe_runner.base:MoeRunnerConfig.gemm1_beta": (),
    f"{_MOE}.moe_runner.base:MoeRunnerConfig.gemm1_clamp_limit": (),
    f"{_MOE}.moe_runner.base:MoeRunnerConfig.num_experts": (),
    f"{_MOE}.moe_runner.base:MoeRunnerConfig.params_dtype": (),
    f"{_MOE}.moe_runner.triton:TritonMoeQuantInfo.b13": (),
    f"{_MOE}.moe_runner.triton:TritonMoeQuantInfo.b2": (),
    f"{_MOE}.moe_runner.triton:TritonMoeQuantInfo.block_shape": (),
    f"{_MOE}.moe_runner.triton:TritonMoeQuantInfo.w13_scale": (),
    f"{_MOE}.moe_runner.triton:TritonMoeQuantInfo.w2_scale": (),
    f"{_MOE}.token_dispatcher.standard:StandardCombineInput.hidden_states": (),
    f"{_MOE}.token_dispatcher.standard:StandardDispatchOutput.hidden_states_pre_quant": (),
    f"{_MOE}.token_dispatcher.standard:StandardDispatchOutput.hidden_states_scale": (),
    f"{_MOE}.topk:TopKOutputChecker.format_is_standard": (),
    f"{_MOE}.utils:MoeA2ABackend.is_none": (),
    f"{_MOE}.utils:MoeRunnerBackend.is_auto": (),
    f"{_MOE}.utils:MoeRunnerBackend.is_triton": (),
    "sglang.srt.plugins.hook_registry:HookType.AROUND": (),
}

_logger = logging.getLogger(__name__)


def register() -> None:
    """Hooks into SGLang if the plug-in is on. SGLang applies the hooks when all plug-ins have registered theirs."""
    if not _common.is_enabled():
        return
    try:
        refusal = _register()
    except Exception as error:  # importing a part of a server can raise anything
        refusal = f"this version does not fit the plug-in ({type(error).__name__}: {error})"
    if refusal and multiprocessing.parent_process() is None:
        # SGLang has not set up logging yet, so a lower level would be lost.
        _logger.warning("gemmsmith runs no layer. SGLang keeps them all: %s.", refusal)


def _register() -> str | None:
    from sglang.srt.utils import get_device_sm, is_cuda

    # Unlike PyTorch's query, this one leaves CUDA uninitialised in processes that only launch others.
    capability = divmod(get_device_sm(), 10) if is_cuda() else None
    if capability is not None and capability[0] > 9:
        _common.hide_dropin()
    # The drop-in needs this even if we take no layer.
    if not _common.moved_hooks({_BATCH_INVARIANCE: ()}):
        _wrap(_BATCH_INVARIANCE, _enable_batch_invariance)
    if refusal := _common.gpu_refusal(capability) or mismatch():
        return refusal

    from gemmsmith.plugins.sglang import _experts, _linear, _mxfp4, _start_up

    for target in _LINEARS:
        _wrap(target, _linear.run)
    _wrap(_MXFP8_LINEAR, _linear.run_mxfp8)
    _wrap(_WHOLE_LINEAR, _linear.run_whole_scales)
    _wrap(_MODEL_DEFAULTS, _mxfp4.model_defaults)
    _wrap(_FINISH_FP8, _mxfp4.finish_loading_beside_fp8)
    _wrap(_FINISH_MXFP4, _mxfp4.finish_loading)
    _wrap(_APPLY_MXFP4, _mxfp4.apply)
    _wrap(_BUILD_EXPERTS, _experts.build)
    _wrap(_RUN_EXPERTS, _experts.run)
    if moved := _common.moved_hooks({_MODEL_READY: ()}):
        _logger.warning("gemmsmith runs quantised layers, but cannot count them: %s.", moved)
    else:
        _wrap(_MODEL_READY, _start_up.finish)
    return None


def mismatch() -> str | None:
    moved = _common.moved_hooks(HOOKS) or _changed_signature()
    return moved and f"the plug-in is written for SGLang {TESTED_VERSION}, and here {moved}"


def _changed_signature() -> str | None:
    """A new parameter may change the arithmetic, and some are passed by position."""
    for name, expected in HOOKS.items():
        if expected and (found := tuple(inspect.signature(pkgutil.resolve_name(name)).parameters)) != expected:
            return f"{name} has other parameters ({', '.join(found)})"
    return None


def _wrap(target: str, hook: Callable[..., Any]) -> None:
    """`hook` is called in place of `target`, with the original before the other arguments."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(target.replace(":", "."), hook, HookType.AROUND)


def _enable_batch_invariance(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    gemmsmith.use_deterministic_algorithms(True)
    return original(*arguments, **keywords)
