"""Once a model is loaded, compiles the kernels for the layers that we took, and logs which those are."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.quantization.mxfp4 import Mxfp4MoEMethod
from sglang.srt.runtime_context import get_parallel

from gemmsmith._ops.quantize import WEIGHT_BLOCK
from gemmsmith.plugins._common import OTHER_FORMAT, Summary
from gemmsmith.plugins._compiling import compile_experts, compile_in_background, compile_linear, wait_for_compiles
from gemmsmith.plugins.sglang import _experts, _linear, _mxfp4
from gemmsmith.plugins.sglang._weights import SMALL_BLOCK, is_mxfp4

# Those that call `apply_fp8_linear`.
_WHOLE_SCALE_METHODS = (
    "Fp8LinearMethod",
    "W8A8Fp8LinearMethod",
    "ModelOptFp8LinearMethod",
    "CompressedTensorsW8A8Fp8",
    "QuarkW8A8Fp8",
)

_logger = logging.getLogger(__package__)


def finish(original: Callable[..., Any], model_runner: Any, *arguments: Any, **keywords: Any) -> Any:
    try:
        summary = Summary()
        for kind, refusal in _layers(model_runner.model):
            summary.add(kind, refusal)
            if refusal is None:
                compile_in_background(experts=kind == "expert")
        wait_for_compiles()
        if get_parallel().tp_rank == 0:
            _logger.info("%s", summary.line("SGLang"))
    except Exception as error:  # any model's layers come here, and they run without this
        _logger.warning("gemmsmith runs quantised layers, but cannot count them: %r.", error)
    return original(model_runner, *arguments, **keywords)


def _layers(model: torch.nn.Module) -> Iterator[tuple[str, str | None]]:
    """Each layer's kind, and why it stays with SGLang. It starts to compile the GEMMs of other formats than 128x128."""
    from sglang.srt.layers.linear import LinearBase
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    adapted = {module.base_layer for module in model.modules() if hasattr(module, "_lora_runner")}
    for layer in model.modules():
        if isinstance(layer, LinearBase):
            yield "linear", _linear_refusal(layer)
        elif isinstance(layer, FusedMoE):
            yield "expert", "LoRA" if layer in adapted else _expert_refusal(layer)


def _method(layer: Any) -> Any:
    """Layers from compressed-tensors checkpoints keep in a scheme what others keep in their method."""
    return getattr(layer, "scheme", None) or layer.quant_method


def _linear_weight(layer: Any, method: Any) -> tuple[Any, Any, Any] | None:
    """The data [N, K], the scales and their block, if the layer calls one of the functions that we wrap."""
    if getattr(layer, "weight_scale_inv_deepgemm", None) is not None and getattr(method, "use_mxfp8", False):
        return layer.weight, layer.weight_scale_inv_deepgemm, (1, SMALL_BLOCK)
    scales = getattr(layer, "weight_scale_inv", getattr(layer, "weight_scale", None))
    if scales is None or getattr(getattr(layer, "weight", None), "dtype", None) != torch.float8_e4m3fn:
        return None
    if getattr(method, "w8a8_block_fp8_linear", None) and method.weight_block_size:
        return layer.weight, scales, tuple(method.weight_block_size)
    return (layer.weight.t(), scales.reshape(-1), None) if type(method).__name__ in _WHOLE_SCALE_METHODS else None


def _linear_refusal(layer: Any) -> str | None:
    method = _method(layer)
    if getattr(method, "use_marlin", False):
        return "SGLang chose Marlin"
    if (weight := _linear_weight(layer, method)) is None:
        return OTHER_FORMAT
    if getattr(layer, "keep_plain_weight_layout", False):
        return "the model multiplies by the weight itself"
    refusal = _linear.refusal(*weight)
    if refusal is None and weight[2] != WEIGHT_BLOCK:
        compile_linear(weight[:2])
    return refusal


def _expert_weights(layer: Any, method: Any) -> Any:
    """As the method gives them to the Triton runner. None if that is unknown."""
    if isinstance(method, Mxfp4MoEMethod):
        return _mxfp4.weights_of(method, layer) if hasattr(method, "gemmsmith_refusal") else None
    if type(method).__name__ == "ModelOptFp8MoEMethod":
        scales = {"w13_scale": layer.w13_weight_scale, "w2_scale": layer.w2_weight_scale}
        return TritonMoeQuantInfo(layer.w13_weight, layer.w2_weight, **scales)
    try:
        return method.get_triton_quant_info(layer)
    except (AttributeError, NotImplementedError):
        return None


def _expert_refusal(layer: Any) -> str | None:
    method = _method(layer)
    if refusal := getattr(method, "gemmsmith_refusal", None):
        return str(refusal)
    if not isinstance(runner := getattr(method, "runner", None), MoeRunner):
        return _experts.settings_refusal() or "SGLang runs it by a kernel of its own"
    if (weights := _expert_weights(layer, method)) is None:
        return _experts.settings_refusal() or OTHER_FORMAT
    refusal = _experts.refusal(runner, weights)
    if refusal is None and (is_mxfp4(weights.w2_weight) or weights.block_shape != list(WEIGHT_BLOCK)):
        compile_experts((weights.w13_weight, weights.w13_scale), (weights.w2_weight, weights.w2_scale))
    return refusal
