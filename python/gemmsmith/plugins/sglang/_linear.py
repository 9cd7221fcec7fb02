"""SGLang's block-FP8 linear layers. `torch.compile` traces all of this."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend

import gemmsmith
from gemmsmith.plugins.sglang._weights import blocks, weight_refusal

_WANTS_GEMV = envs.SGLANG_ENABLE_FP8_BLOCK_GEMV.get()


def refusal(weight: torch.Tensor, scales: torch.Tensor, block: Sequence[int]) -> str | None:
    """Why a layer stays with SGLang. None if it is ours."""
    backend = get_fp8_gemm_runner_backend()
    if not backend.is_auto():
        return f"--fp8-gemm-backend is {backend.value}"
    if _WANTS_GEMV:
        return "SGLANG_ENABLE_FP8_BLOCK_GEMV is set"
    return weight_refusal(weight, scales, block)


def run(original: Callable[..., torch.Tensor], *arguments: Any, **keywords: Any) -> torch.Tensor:
    result = _linear(*arguments, **keywords)
    return original(*arguments, **keywords) if result is None else result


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
    if input_scale is None and not act_scale_ue8m0 and output is None:
        return gemmsmith.linear(input, (weight, weight_scale), bias, constant_weights=constant)

    n, k = weight.shape
    rows = input.reshape(-1, k)
    dtype = input.dtype if input_scale is None else torch.bfloat16
    if output is None:
        output = input.new_empty((*input.shape[:-1], n), dtype=dtype)
    elif output.dtype != dtype or not output.is_contiguous():
        return None
    if input_scale is None:
        pair = gemmsmith.quantize(rows, ue8m0=act_scale_ue8m0, aligned=True)
    elif input_scale.dtype == torch.float32 and input_scale.shape == (rows.shape[0], blocks(k)):
        pair = rows, input_scale
    else:
        return None
    gemmsmith.fp8_gemm_nt(pair, (weight, weight_scale), output.view(-1, n), bias=bias, constant_weights=constant)
    return output
