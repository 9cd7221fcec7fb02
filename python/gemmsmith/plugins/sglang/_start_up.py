"""Once a model is loaded, compiles the kernels for the layers that we took, and logs which those are."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.runtime_context import get_parallel

from gemmsmith.plugins._common import Summary, compile_in_background, wait_for_compiles
from gemmsmith.plugins.sglang import _experts, _linear
from gemmsmith.plugins.sglang._weights import NOT_BLOCK_FP8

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
        _logger.warning("gemmsmith runs block-FP8 layers, but cannot count them: %r.", error)
    return original(model_runner, *arguments, **keywords)


def _layers(model: torch.nn.Module) -> Iterator[tuple[str, str | None]]:
    """Each layer's kind, and why it stays with SGLang."""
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


def _linear_refusal(layer: Any) -> str | None:
    method = _method(layer)
    if not getattr(method, "w8a8_block_fp8_linear", None) or not method.weight_block_size:
        return NOT_BLOCK_FP8
    if getattr(method, "use_marlin", False):
        return "SGLang chose Marlin"
    if getattr(layer, "keep_plain_weight_layout", False):
        return "the model multiplies by the weight itself"
    scales = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    return _linear.refusal(layer.weight, scales, method.weight_block_size)


def _expert_refusal(layer: Any) -> str | None:
    method = _method(layer)
    if not getattr(method, "weight_block_size", None) or not hasattr(method, "get_triton_quant_info"):
        return NOT_BLOCK_FP8
    if not isinstance(runner := getattr(method, "runner", None), MoeRunner):
        return _experts.settings_refusal() or "SGLang runs it by a kernel of its own"
    return _experts.refusal(runner, method.get_triton_quant_info(layer))
