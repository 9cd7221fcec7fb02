"""Finds which of a loaded model's quantised layers are ours, and why the others are not."""

from typing import Any

import torch
from vllm.model_executor.kernels.linear import _get_linear_backend
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearLayerConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from gemmsmith.plugins._common import Summary
from gemmsmith.plugins.vllm._experts import BACKEND_NAME, REFUSAL_ATTRIBUTE, GemmsmithExperts
from gemmsmith.plugins.vllm._linear import GemmsmithFp8BlockLinearKernel, linear_refusal

_OTHER_FORMAT = "not FP8 in 128x128 blocks"


def summarize(model: torch.nn.Module) -> Summary:
    summary = Summary()
    for layer in model.modules():
        if isinstance(layer, LinearBase):
            summary.add("linear", _why_not_linear(layer))
        elif isinstance(layer, RoutedExperts):
            summary.add("expert", _why_not_experts(layer))
    return summary


def _why_not_linear(layer: Any) -> str | None:
    if isinstance(layer.quant_method, UnquantizedLinearMethod):
        return "not quantised"
    # Each quantisation method keeps its kernel under a name of its own, and compressed-tensors on the layer's scheme.
    holders = (layer.quant_method, getattr(layer, "scheme", None))
    for kernel in (value for holder in holders for value in getattr(holder, "__dict__", {}).values()):
        if isinstance(kernel, GemmsmithFp8BlockLinearKernel):
            return "the model runs it as an einsum" if getattr(layer, "is_bmm", False) else None
        if isinstance(config := getattr(kernel, "config", None), Fp8LinearLayerConfig):
            return linear_refusal(config) or _named_linear_backend() or f"vLLM chose {type(kernel).__name__}"
    return _OTHER_FORMAT


def _named_linear_backend() -> str | None:
    backend = _get_linear_backend(quantization="fp8_block_w8a8")
    return None if backend == "auto" else f"--linear-backend is {backend}"


def _why_not_experts(layer: Any) -> str | None:
    if getattr(layer.quant_method, "experts_cls", None) is GemmsmithExperts:
        return None
    if (backend := layer.moe_config.moe_backend) not in ("auto", BACKEND_NAME):
        return f"--moe-backend is {backend}"
    return getattr(layer.moe_config, REFUSAL_ATTRIBUTE, None) or _OTHER_FORMAT
