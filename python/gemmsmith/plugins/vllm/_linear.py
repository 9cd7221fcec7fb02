"""vLLM's quantised linear layers, on `gemmsmith.linear`. It has a list of kernels for each kind of format."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.config.quantization import user_activation_override
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.kernels.linear.fp8.cutlass import CutlassFp8LinearKernel
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.kernels.linear.mxfp8.Mxfp8LinearKernel import Mxfp8LinearKernel
from vllm.model_executor.layers.quantization.utils.fp8_utils import deepgemm_post_process_fp8_weight_block
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym
from vllm.model_executor.utils import replace_parameter

import gemmsmith
import gemmsmith.operators  # which a graph from vLLM's cache calls without having been traced
from gemmsmith._ops.quantize import WEIGHT_BLOCK
from gemmsmith._ops.weight_formats import SMALL_BLOCK
from gemmsmith.plugins._common import OTHER_FORMAT
from gemmsmith.plugins._compiling import compile_candidates, compile_in_background, compile_linear
from gemmsmith.plugins._whole_scales import multiply_with_whole_scales
from gemmsmith.plugins.vllm._shared_weights import preload_refusal

_FLASHINFER_SWITCH = "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER"
_NOT_BF16 = "its activations are not BF16"


def mxfp4_refusal(kind: str) -> str | None:
    """We give MXFP4 weights FP8 activations, whatever the checkpoint says. `kind` is "linear" or "moe"."""
    if user_activation_override(kind, get_current_vllm_config_or_none())[1]:
        return "--quantization-config names a format for its activations"
    return "VLLM_STRICT_QUANT_SCHEME is set" if envs.VLLM_STRICT_QUANT_SCHEME else None


class OurLinearKernel:
    """Runs on the checkpoint's own bits. Only a reload writes the weights, so they are constant during a step."""

    is_in_use = False  # by any layer of this process
    config: Any

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        type(self).is_in_use = True
        compile_in_background(experts=False)

    @staticmethod
    def refusal(config: Any) -> str | None:
        """Why we leave a layer with this configuration to vLLM. None if we take it."""
        raise NotImplementedError

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None  # the class is registered only on a GPU that we take

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        refusal = cls.refusal(config) or preload_refusal(get_current_vllm_config_or_none())
        return refusal is None, refusal

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class GemmsmithFp8BlockLinearKernel(OurLinearKernel, Fp8BlockLinearKernel):  # type: ignore[misc]
    """Blocks of 128x128 or 32x32."""

    @staticmethod
    def refusal(config: Any) -> str | None:
        block, of_input = tuple(config.weight_quant_key.scale.group_shape), config.activation_quant_key.scale
        if block not in (WEIGHT_BLOCK, SMALL_BLOCK):
            return OTHER_FORMAT
        if block == WEIGHT_BLOCK:
            has_our_rule = config.activation_quant_key == kFp8Dynamic128Sym and not config.activation_scale_ue8m0
        else:
            has_our_rule = not of_input.static and tuple(of_input.group_shape) == (1, block[1])
        if not has_our_rule:
            return "its input is quantised by another rule"
        if {config.input_dtype, config.out_dtype} != {torch.bfloat16}:
            return _NOT_BF16
        if envs.is_set(_FLASHINFER_SWITCH) and getattr(envs, _FLASHINFER_SWITCH):
            return f"{_FLASHINFER_SWITCH} names FlashInfer"
        return None

    def input_quant_key(self) -> Any:
        """Lets the activation before this layer quantise its own result, which saves a pass over it."""
        is_whole = self.config.weight_shape[1] % WEIGHT_BLOCK[1] == 0
        return kFp8Dynamic128Sym if is_whole and tuple(self.weight_group_shape) == WEIGHT_BLOCK else None

    def process_weights_after_loading(self, layer: Any) -> None:
        parameters, block = self._get_layer_params(layer), tuple(self.weight_group_shape)
        weight, scales = parameters.weight.data, _as_float32(parameters.block_scale.data)
        if getattr(layer, "is_bmm", False):  # the model hands it to `deep_gemm.fp8_einsum` itself
            weight, scales = deepgemm_post_process_fp8_weight_block(
                weight, scales, block, use_e8m0=False, is_bmm=True, bmm_batch_size=layer.bmm_batch_size
            )
        elif block != WEIGHT_BLOCK:
            compile_linear((weight, scales))
        replace_parameter(layer, "weight", weight)
        replace_parameter(layer, parameters.block_scale_attr, scales)

    def apply_weights(self, layer: Any, x: Any, bias: Tensor | None = None, **keywords: Any) -> Any:
        if not isinstance(x, Tensor):
            return super().apply_weights(layer, x, bias, **keywords)
        parameters = self._get_layer_params(layer)
        return gemmsmith.linear(x, (parameters.weight, parameters.block_scale), bias, constant_weights=True)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        result = A.new_empty((A.shape[0], B.shape[0]), dtype=self.config.out_dtype)
        gemmsmith.fp8_gemm_nt((A, As), (B, Bs), result, recipe=(1, *self.weight_group_shape), constant_weights=True)
        return result


class GemmsmithFp8LinearKernel(OurLinearKernel, CutlassFp8LinearKernel):  # type: ignore[misc]
    """A scale for each channel or tensor. Only the GEMM is ours, so vLLM still fuses its quantiser into other kernels.

    vLLM knows this base class to be batch-invariant, and in that mode dequantises the weights of most others.
    """

    @staticmethod
    def refusal(config: Any) -> str | None:
        if config.out_dtype != torch.bfloat16:
            return _NOT_BF16
        return "vLLM pads its weight" if any(size % 16 for size in config.weight_shape) else None

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        weight, scales, *_ = self._get_layer_params(layer)

        def multiply(rows: int) -> Tensor:
            x = weight.new_empty(rows, len(weight)), scales.new_empty(rows, 1)
            return multiply_with_whole_scales(x, (weight, scales), None, self.config.out_dtype)

        compile_candidates(multiply, weight, scales)

    def apply_scaled_mm(
        self, *, A: Tensor, B: Tensor, out_dtype: torch.dtype, As: Tensor, Bs: Tensor, bias: Any, output_shape: Any
    ) -> Tensor:
        result = multiply_with_whole_scales((A, As), (B, Bs), bias, out_dtype, constant_weights=True)
        return result.view(*output_shape)


class GemmsmithMxfp8LinearKernel(OurLinearKernel, Mxfp8LinearKernel):  # type: ignore[misc]
    """MXFP8, as which vLLM also loads DeepSeek-V4.1's blocks of 32x32."""

    @staticmethod
    def refusal(config: Any) -> str | None:
        return "its input is not to be quantised" if config.activation_quant_key is None else None

    def process_weights_after_loading(self, layer: Any) -> None:
        scales, runs = layer.weight_scale.data, SMALL_BLOCK[0]
        # vLLM repeats the scale of a 32x32 block for each of its rows, which doubles the work of the GEMM's mainloop.
        if torch.equal(scales[::runs].repeat_interleave(runs, 0)[: len(scales)], scales):
            scales = _as_float32(scales[::runs])
        elif scales.shape[1] > 4:  # one word of scales would not show its block
            scales = gemmsmith.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
        replace_parameter(layer, "weight", layer.weight.data)
        replace_parameter(layer, "weight_scale", scales)
        compile_linear((layer.weight, layer.weight_scale))

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return gemmsmith.linear(x, (layer.weight, layer.weight_scale), bias, constant_weights=True)


class GemmsmithMxfp4LinearKernel(OurLinearKernel, MxFp4LinearKernel):  # type: ignore[misc]
    @staticmethod
    def refusal(config: Any) -> str | None:
        return mxfp4_refusal("linear")

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> Any:
        return kFp8Dynamic128Sym

    def process_weights_after_loading(self, layer: Any) -> None:
        data, scales = gemmsmith.pack_weight((layer.weight.data, layer.weight_scale.data))
        replace_parameter(layer, "weight", data)
        replace_parameter(layer, "weight_scale", scales)
        compile_linear((layer.weight, layer.weight_scale))

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return gemmsmith.linear(x, (layer.weight, layer.weight_scale), bias, constant_weights=True)


# Each of our kernels, by the name of vLLM's list that it joins.
KERNELS: dict[str, Any] = {
    "_POSSIBLE_FP8_BLOCK_KERNELS": GemmsmithFp8BlockLinearKernel,
    "_POSSIBLE_FP8_KERNELS": GemmsmithFp8LinearKernel,
    "_POSSIBLE_MXFP8_KERNELS": GemmsmithMxfp8LinearKernel,
    "_POSSIBLE_MXFP4_KERNELS": GemmsmithMxfp4LinearKernel,
}


def _as_float32(scales: Tensor) -> Tensor:
    """Exact for every type that checkpoints have. Bytes are exponents."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
