"""vLLM's block-FP8 linear layers, on `gemmsmith.linear`."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.layers.quantization.utils.fp8_utils import deepgemm_post_process_fp8_weight_block
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym
from vllm.model_executor.utils import replace_parameter

import gemmsmith
import gemmsmith.operators  # which a graph from vLLM's cache calls without having been traced
from gemmsmith._ops.quantize import WEIGHT_BLOCK
from gemmsmith.plugins._common import compile_in_background
from gemmsmith.plugins.vllm._shared_weights import preload_refusal

_FLASHINFER_SWITCH = "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER"


def linear_refusal(config: Any) -> str | None:
    """Why we leave a layer with this `Fp8LinearLayerConfig` to vLLM. None if we take it."""
    if tuple(config.weight_quant_key.scale.group_shape) != WEIGHT_BLOCK:
        return "not FP8 in 128x128 blocks"
    if config.activation_quant_key != kFp8Dynamic128Sym or config.activation_scale_ue8m0:
        return "its input is quantised by another rule"
    if {config.input_dtype, config.out_dtype} != {torch.bfloat16}:
        return "its activations are not BF16"
    if envs.is_set(_FLASHINFER_SWITCH) and getattr(envs, _FLASHINFER_SWITCH):
        return f"{_FLASHINFER_SWITCH} names FlashInfer"
    return preload_refusal(get_current_vllm_config_or_none())


class GemmsmithFp8BlockLinearKernel(Fp8BlockLinearKernel):  # type: ignore[misc]
    """Runs on the checkpoint's own bits. Only a reload writes the weights, so they are constant during a step."""

    is_in_use = False  # by any layer of this process

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        type(self).is_in_use = True
        compile_in_background(experts=False)

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None  # the class is registered only on a GPU that we take

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        refusal = linear_refusal(config)
        return refusal is None, refusal

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def input_quant_key(self) -> Any:
        """Lets the activation before this layer quantise its own result, which saves a pass over it."""
        return kFp8Dynamic128Sym if self.config.weight_shape[1] % WEIGHT_BLOCK[1] == 0 else None

    def process_weights_after_loading(self, layer: Any) -> None:
        parameters = self._get_layer_params(layer)
        weight, scales = parameters.weight.data, _as_float32(parameters.block_scale.data)
        if getattr(layer, "is_bmm", False):  # the model hands it to `deep_gemm.fp8_einsum` itself
            weight, scales = deepgemm_post_process_fp8_weight_block(
                weight, scales, WEIGHT_BLOCK, use_e8m0=False, is_bmm=True, bmm_batch_size=layer.bmm_batch_size
            )
        replace_parameter(layer, "weight", weight)
        replace_parameter(layer, parameters.block_scale_attr, scales)

    def apply_weights(self, layer: Any, x: Any, bias: Tensor | None = None, **keywords: Any) -> Any:
        if not isinstance(x, Tensor):
            return super().apply_weights(layer, x, bias, **keywords)
        parameters = self._get_layer_params(layer)
        return gemmsmith.linear(x, (parameters.weight, parameters.block_scale), bias, constant_weights=True)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        result = A.new_empty((A.shape[0], B.shape[0]), dtype=self.config.out_dtype)
        gemmsmith.fp8_gemm_nt((A, As), (B, Bs), result, constant_weights=True)
        return result


def _as_float32(scales: Tensor) -> Tensor:
    """Exact for every type that checkpoints have. Bytes are exponents."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
