"""The vLLM plug-in. vLLM imports this module in every process, whether or not the plug-in is on."""

import functools
import logging
import multiprocessing

from gemmsmith.plugins._common import VLLM_LOGGER, gpu_refusal, hide_dropin, is_enabled, moved_hooks

TESTED_VERSION = "0.36.0"

_LINEAR = "vllm.model_executor.kernels.linear"
_MOE = "vllm.model_executor.layers.fused_moe"
_QUANTIZATION = "vllm.model_executor.layers.quantization"

HOOKS: dict[str, tuple[str, ...]] = {
    f"{_LINEAR}:_POSSIBLE_FP8_BLOCK_KERNELS": (),
    f"{_LINEAR}:_POSSIBLE_FP8_KERNELS": (),
    f"{_LINEAR}:_POSSIBLE_MXFP4_KERNELS": (),
    f"{_LINEAR}:_POSSIBLE_MXFP8_KERNELS": (),
    f"{_LINEAR}:_get_linear_backend": ("quantization",),
    f"{_LINEAR}.fp8.base:Fp8LinearLayerConfig": ("weight_quant_key", "out_dtype", "activation_scale_ue8m0"),
    f"{_LINEAR}.fp8.block_base:Fp8BlockLinearKernel.apply_weights": ("layer", "x", "bias"),
    f"{_LINEAR}.fp8.block_base:Fp8BlockLinearKernel.apply_block_scaled_mm": ("A", "B", "As", "Bs"),
    f"{_LINEAR}.fp8.block_base:Fp8BlockLinearKernel.input_quant_key": (),
    f"{_LINEAR}.fp8.block_base:FP8BlockParams.block_scale_attr": (),
    f"{_LINEAR}.fp8.cutlass:CutlassFp8LinearKernel.apply_scaled_mm": (
        *("A", "B", "out_dtype", "As", "Bs", "bias", "output_shape"),
    ),
    f"{_LINEAR}.mxfp4.base:MxFp4LinearLayerConfig": ("activation_quant_key",),
    f"{_LINEAR}.mxfp8.Mxfp8LinearKernel:Mxfp8LinearLayerConfig": ("activation_quant_key",),
    f"{_MOE}.activation:ApplyMoEActivationConfig": (
        *("clamp_limit", "alpha", "beta", "activation_situ_beta", "activation_situ_linear_beta"),
    ),
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.w1_bias": (),
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.w2_bias": (),
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.apply": (
        *("output", "hidden_states", "w1", "w2", "topk_weights", "topk_ids"),
        *("expert_map", "a1q_scale", "apply_router_weight_on_input"),
    ),
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.expects_unquantized_inputs": (),
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.is_supported_config": (
        *("cls", "moe_config", "weight_key", "activation_key", "activation_format"),
    ),
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.workspace_shapes": ("M", "N", "K"),
    f"{_MOE}.oracle.base:MoEKernelOracle.select_oot_backend": (),
    f"{_MOE}.oracle.fp8:convert_to_fp8_moe_kernel_format": ("experts_cls", "layer", "w13", "w2", "w13_scale"),
    f"{_MOE}.oracle.fp8:refine_fp8_moe_block_shape": ("config", "weight_block_size"),
    f"{_MOE}.oracle.mxfp4:convert_weight_to_mxfp4_moe_kernel_format": ("experts_cls",),
    f"{_MOE}.oracle.mxfp4:Mxfp4MoeBackend.XPU": (),
    f"{_MOE}.oracle.mxfp4:Mxfp4MoEKernelOracle.return_or_raise": ("kernel_classes", "backend_name"),
    f"{_MOE}.oracle.mxfp4:Mxfp4MoEKernelOracle.try_backend": ("kernel_classes",),
    f"{_MOE}.oracle.mxfp8:_BACKEND_NAME_MAP": (),
    f"{_MOE}.oracle.mxfp8:_SUPPORTED_BACKENDS": (),
    f"{_MOE}.oracle.mxfp8:_mxfp8_backend_to_kernel_cls": ("backend",),
    f"{_QUANTIZATION}.mxfp4:convert_gpt_oss_weight_to_mxfp4_moe_kernel_format": ("mxfp4_backend", "layer"),
    f"{_QUANTIZATION}.mxfp4:select_deepseek_v4_mxfp4_moe_backend": ("config",),
    f"{_QUANTIZATION}.mxfp4:select_mxfp4_moe_backend": ("config",),
    f"{_QUANTIZATION}.utils.fp8_utils:deepgemm_post_process_fp8_weight_block": ("use_e8m0", "is_bmm", "bmm_batch_size"),
    "vllm.config.quantization:user_activation_override": ("kind", "config"),
    "vllm.envs:environment_variables": (),
    "vllm.logger:_VllmLogger.info_once": ("scope",),
    "vllm.model_executor.model_loader.utils:finalize_model_weights": ("model",),
    "vllm.platforms.interface:Platform.get_moe_backends": (),
    "vllm.preload.model_share:build_weight_cache_key": ("vllm_config",),
    "vllm.preload.protocol:WeightCacheKey": ("moe_backend",),
    "vllm.utils.deep_gemm:_deep_gemm_nvcc_path": (),
    "vllm.utils.deep_gemm:_nvcc_version": (),
    "vllm.utils.deep_gemm:is_deep_gemm_supported.cache_clear": (),
}


def register() -> None:
    if is_enabled():
        _register()


@functools.cache
def _register() -> None:
    try:
        if not (refusal := _gpu_refusal() or mismatch()):
            from gemmsmith.plugins.vllm._install import install

            install()
    except Exception as error:  # a plug-in that does not fit must not keep vLLM from starting
        refusal = f"this vLLM does not fit the plug-in ({type(error).__name__}: {error})"
    # The engine and every worker load the plug-in too, and one line is enough.
    if refusal and multiprocessing.parent_process() is None:
        logging.getLogger(VLLM_LOGGER).warning("gemmsmith runs no layer. vLLM keeps them all: %s.", refusal)


def _gpu_refusal() -> str | None:
    from vllm.platforms import current_platform

    refusal = gpu_refusal(current_platform.get_device_capability() if current_platform.is_cuda() else None)
    if refusal and current_platform.support_deep_gemm():
        hide_dropin()
    return refusal


def mismatch() -> str | None:
    moved = moved_hooks(HOOKS)
    return moved and f"the plug-in is written for vLLM {TESTED_VERSION}, and here {moved}"
