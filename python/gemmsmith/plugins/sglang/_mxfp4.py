"""Keeps SGLang's MXFP4 experts on its Triton runner, and in four bits, so that `_experts.run` gets them.

On Hopper SGLang gives them to Marlin or FlashInfer, if it knows the model, and otherwise expands them to BF16.
"""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.runtime_context import get_lora

import gemmsmith
from gemmsmith.plugins.sglang import _experts

# The models for which either choice means MXFP4 experts that `moe` can run.
_MODELS = ("GptOssForCausalLM", "DeepseekV4ForCausalLM", "MiMoV2ForCausalLM", "MiMoV2FlashForCausalLM")
_CHOICES = ("marlin", "flashinfer_mxfp4")
_SETTING = "moe_runner_backend"
_NO_UPDATES = (
    "Weights cannot be updated while gemmsmith runs MXFP4 experts, since it has packed them. Restart with a "
    "--moe-runner-backend."
)

_logger = logging.getLogger(__package__)


def model_defaults(original: Callable[..., Any], architecture: str, server_args: Any, hf_config: Any) -> Any:
    """SGLang's defaults for a model, less its choice of a runner for experts that we take."""
    declarations = original(architecture, server_args, hf_config)
    settings = resolving_view(server_args)
    is_plain = settings.moe_a2a_backend in (None, "none") and settings.dtype in ("auto", "bfloat16")
    if architecture not in _MODELS or not is_plain or settings.enable_lora or settings.lora_paths:
        return declarations
    for _, defaults in declarations:
        if defaults.get(_SETTING) in _CHOICES:
            _logger.warning("gemmsmith runs the MXFP4 experts, in place of %s.", defaults.pop(_SETTING))
    return declarations


def weights_of(method: Any, layer: Any) -> TritonMoeQuantInfo:
    """Those of a layer whose method is `Mxfp4MoEMethod`."""
    biases = (layer.w13_weight_bias, layer.w2_weight_bias) if method.with_bias else ()
    scales = {"w13_scale": layer.w13_weight_scale, "w2_scale": layer.w2_weight_scale}
    return TritonMoeQuantInfo(layer.w13_weight, layer.w2_weight, *biases, **scales)


def finish_loading(original: Callable[..., None], method: Any, layer: Any) -> None:
    """For `Mxfp4MoEMethod`."""
    if not _take(method, layer, lambda: weights_of(method, layer)):
        original(method, layer)


def finish_loading_beside_fp8(original: Callable[..., None], method: Any, layer: Any) -> None:
    """For `Fp8MoEMethod`, which also loads the MXFP4 experts of a model that is otherwise in FP8."""
    original(method, layer)
    if method.is_fp4_expert:
        _take(method, layer, lambda: method.get_triton_quant_info(layer))


def apply(original: Callable[..., Any], method: Any, layer: Any, dispatch_output: Any) -> Any:
    """For `Mxfp4MoEMethod`, which would give the runner no scales."""
    if getattr(method, "gemmsmith_refusal", "") is None:
        return method.runner.run(dispatch_output, weights_of(method, layer))
    return original(method, layer, dispatch_output)


def _take(method: Any, layer: Any, get_weights: Callable[[], Any]) -> bool:
    """Packs the weights if the layer is ours, and notes why if it is not."""
    if not isinstance(runner := getattr(method, "runner", None), MoeRunner):
        return False
    if not hasattr(method, "gemmsmith_refusal"):  # SGLang deletes the scales of a layer that it keeps
        # Adapters wrap the layer later, and run it by Triton.
        method.gemmsmith_refusal = "LoRA" if get_lora().enable_lora else _experts.refusal(runner, get_weights())
    if method.gemmsmith_refusal is not None:
        return False
    weights = get_weights()
    for data, scales in ((weights.w13_weight, weights.w13_scale), (weights.w2_weight, weights.w2_scale)):
        data.data, scales.data = gemmsmith.pack_weight((data.data, scales.data))
    layer._derived_weight_cache_error = _NO_UPDATES
    return True
