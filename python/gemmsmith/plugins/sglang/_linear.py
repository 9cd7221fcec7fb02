"""SGLang's FP8 linear layers. `torch.compile` traces all of this."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend, use_triton_w8a8_fp8_kernel

import gemmsmith
from gemmsmith.plugins._whole_scales import multiply_with_whole_scales
from gemmsmith.plugins.sglang._weights import SMALL_BLOCK, blocks, weight_refusal

_WANTS_GEMV = envs.SGLANG_ENABLE_FP8_BLOCK_GEMV.get()


def refusal(weight: torch.Tensor, scales: torch.Tensor, block: Sequence[int] | None) -> str | None:
    """Why a layer stays with SGLang. None if it is ours. `weight` is [N, K]."""
    backend = get_fp8_gemm_runner_backend()
    if not backend.is_auto():
        return f"--fp8-gemm-backend is {backend.value}"
    if block is None and use_triton_w8a8_fp8_kernel:
        return "USE_TRITON_W8A8_FP8_KERNEL is set"
    if block is None and (weight.stride(1) != 1 or weight.shape[1] % 16):
        return "its weight would be copied in each call"
    if block is not None and _WANTS_GEMV:
        return "SGLANG_ENABLE_FP8_BLOCK_GEMV is set"
    return weight_refusal(weight, scales, block)


def run(original: Callable[..., torch.Tensor], *arguments: Any, **keywords: Any) -> torch.Tensor:
    result = _linear(*arguments, **keywords)
    return original(*arguments, **keywords) if result is None else result


def run_mxfp8(original: Callable[..., torch.Tensor], *arguments: Any, **keywords: Any) -> torch.Tensor:
    result = _mxfp8_linear(*arguments, **keywords)
    return original(*arguments, **keywords) if result is None else result


def run_whole_scales(original: Callable[..., torch.Tensor], *arguments: Any, **keywords: Any) -> torch.Tensor:
    result = _linear_with_whole_scales(*arguments, **keywords)
    return original(*arguments, **keywords) if result is None else result


def _mxfp8_linear(
    input: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    input_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    weight_scale_swizzled: torch.Tensor | None = None,
) -> torch.Tensor | None:
    """On Hopper SGLang has made floats of the scales."""
    return _linear(input, weight, (1, SMALL_BLOCK), weight_scale, input_scale, bias)


def _linear_with_whole_scales(
    input: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    input_scale: torch.Tensor | None = None,
    input_scale_ub: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    cutlass_fp8_supported: bool = True,
    use_per_token_if_dynamic: bool = False,
    pad_output: bool | None = None,
    compressed_tensor_quant: bool = False,
    pre_quant_output_dtype: torch.dtype | None = None,
) -> torch.Tensor | None:
    """For a weight [K, N] with a scale for each channel or tensor.

    An input that is not quantised yet gets blocks of 1x128, which are finer than any that the arguments can ask for.
    """
    if input_scale_ub is not None or refusal(weight.t(), weight_scale, None):
        return None
    constant = isinstance(weight, torch.nn.Parameter)
    if input.itemsize > 1:
        return gemmsmith.linear(input, (weight.t(), weight_scale.reshape(-1)), bias, constant_weights=constant)
    if input_scale is None or input_scale.dtype != torch.float32:
        return None
    x, dtype = (input.reshape(-1, input.shape[-1]), input_scale), pre_quant_output_dtype or torch.bfloat16
    result = multiply_with_whole_scales(x, (weight, weight_scale), bias, dtype, constant_weights=constant)
    return result.view(*input.shape[:-1], weight.shape[1])


def _linear(
    input: torch.Tensor,
    weight: torch.Tensor,
    block_size: Sequence[int],
    weight_scale: torch.Tensor,
    input_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    act_scale_ue8m0: bool = False,
    weight_bf16: torch.Tensor | None = None,
    output: torch.Tensor | None = None,
) -> torch.Tensor | None:
    """Takes SGLang's arguments by their names, and returns None for a call that SGLang must run.

    `weight_bf16` is only a copy of the weight for SGLang's own kernels.
    """
    if refusal(weight, weight_scale, block_size):
        return None
    # A plain tensor was made for this call, as by offloading or stacking, so a kernel may still be writing it.
    constant = isinstance(weight, torch.nn.Parameter)
    width = block_size[1]
    is_small = width == SMALL_BLOCK  # for which `linear` always takes powers of two
    if input_scale is None and (is_small or not act_scale_ue8m0) and output is None:
        return gemmsmith.linear(input, (weight, weight_scale), bias, constant_weights=constant)

    n, k = weight.shape
    rows = input.reshape(-1, k)
    dtype = input.dtype if input_scale is None else torch.bfloat16
    if output is None:
        output = input.new_empty((*input.shape[:-1], n), dtype=dtype)
    elif output.dtype != dtype or not output.is_contiguous():
        return None
    if input_scale is None:
        pair = gemmsmith.quantize(rows, (1, width), ue8m0=act_scale_ue8m0 or is_small, aligned=True)
    elif input_scale.dtype == torch.float32 and input_scale.shape == (rows.shape[0], blocks(k, width)):
        pair = rows, input_scale
    else:
        return None
    d, recipe = output.view(-1, n), (1, *block_size)
    gemmsmith.fp8_gemm_nt(pair, (weight, weight_scale), d, recipe=recipe, bias=bias, constant_weights=constant)
    return output
