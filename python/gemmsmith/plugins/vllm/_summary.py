"""Finds which of a loaded model's quantised layers are ours, and why the others are not."""

from typing import Any

import torch
from vllm.model_executor.kernels.linear import _get_linear_backend
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearLayerConfig
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearLayerConfig
from vllm.model_executor.kernels.linear.mxfp8.Mxfp8LinearKernel import Mxfp8LinearLayerConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from gemmsmith.plugins._common import OTHER_FORMAT, Summary
from gemmsmith.plugins.vllm._experts import BACKEND_NAME, REFUSAL_ATTRIBUTE, GemmsmithExperts
from gemmsmith.plugins.vllm._linear import (
    GemmsmithFp8BlockLinearKernel,
    GemmsmithFp8LinearKernel,
    GemmsmithMxfp4LinearKernel,
    GemmsmithMxfp8LinearKernel,
    OurLinearKernel,
)

_CONFIGS = (Fp8LinearLayerConfig, Mxfp8LinearLayerConfig, MxFp4LinearLayerConfig)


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
        if isinstance(kernel, OurLinearKernel):
            return "the model runs it as an einsum" if getattr(layer, "is_bmm", False) else None
        if isinstance(config := getattr(kernel, "config", None), _CONFIGS):
            ours, scheme = _our_kernel_for(config)
            return ours.can_implement(config)[1] or _named_backend(scheme) or f"vLLM chose {type(kernel).__name__}"
    return OTHER_FORMAT


def _our_kernel_for(config: Any) -> tuple[type[OurLinearKernel], str]:
    """With vLLM's name for that kind of format."""
    if isinstance(config, Mxfp8LinearLayerConfig):
        return GemmsmithMxfp8LinearKernel, "mxfp8"
    if isinstance(config, MxFp4LinearLayerConfig):
        return GemmsmithMxfp4LinearKernel, "mxfp4"
    if config.activation_quant_key.scale.group_shape.is_per_group():
        return GemmsmithFp8BlockLinearKernel, "fp8_block_w8a8"
    return GemmsmithFp8LinearKernel, "fp8_w8a8"


def _named_backend(scheme: str) -> str | None:
    backend = _get_linear_backend(quantization=scheme)
    return None if backend == "auto" else f"--linear-backend is {backend}"


def _why_not_experts(layer: Any) -> str | None:
    if getattr(layer.quant_method, "experts_cls", None) is GemmsmithExperts:
        return None
    if (backend := layer.moe_config.moe_backend) not in ("auto", BACKEND_NAME):
        return f"--moe-backend is {backend}"
    return getattr(layer.moe_config, REFUSAL_ATTRIBUTE, None) or OTHER_FORMAT
