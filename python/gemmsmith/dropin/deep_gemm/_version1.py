"""The five GEMMs and the scale layout of DeepGEMM's version 1, in today's terms."""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec

import torch

from deep_gemm import _C
from gemmsmith._ffi.arguments import Pair, Tensor, check_integers, check_torch_tensor, split_pair
from gemmsmith.utils import ceil_div, get_mn_major_tma_aligned_tensor, get_tma_aligned_size

__all__ = [
    "gemm_fp8_fp8_bf16_nt",
    "get_col_major_tma_aligned_tensor",
    "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    "wgrad_gemm_fp8_fp8_fp32_nt",
]

_SCALE_BLOCK = 128
_INT32_LIMIT = 2**31
_Parameters = ParamSpec("_Parameters")


def _named_in_errors(function: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    """Has an error from the current function, which speaks of its own arguments, say how the old call relates to it."""
    name = function.__name__

    @functools.wraps(function)
    def call(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> None:
        try:
            function(*arguments, **keywords)
        except (RuntimeError, TypeError) as error:
            if not str(error).startswith(name):
                error.args = (f"{name}, which passes lhs, rhs and out on as a, b and d, with a fixed recipe: {error}",)
            raise

    return call


@_named_in_errors
def gemm_fp8_fp8_bf16_nt(lhs: Pair, rhs: Pair, out: Tensor) -> None:
    """`fp8_gemm_nt` with the recipe (1, 128, 128)."""
    _C.fp8_gemm_nt(lhs, rhs, out)


@_named_in_errors
def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(lhs: Pair, rhs: Pair, out: Tensor, m_indices: Tensor) -> None:
    """`m_grouped_fp8_gemm_nt_contiguous` with the row layout."""
    _C.m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, m_indices)


@_named_in_errors
def m_grouped_gemm_fp8_fp8_bf16_nt_masked(lhs: Pair, rhs: Pair, out: Tensor, masked_m: Tensor, expected_m: int) -> None:
    """`m_grouped_fp8_gemm_nt_masked`."""
    _C.m_grouped_fp8_gemm_nt_masked(lhs, rhs, out, masked_m, expected_m)


@_named_in_errors
def wgrad_gemm_fp8_fp8_fp32_nt(lhs: Pair, rhs: Pair, out: Tensor) -> None:
    """Adds `lhs @ rhs.T` to `out`, with the recipe (1, 1, 128). Scales are [S, mn] if that fits, and else [mn, S]."""
    call = "wgrad_gemm_fp8_fp8_fp32_nt"
    a = _with_scales_by_row(*_tensors_of(call, "lhs", lhs))
    b = _with_scales_by_row(*_tensors_of(call, "rhs", rhs))
    _C.fp8_gemm_nt(a, b, out, out, (1, 1, _SCALE_BLOCK))


@_named_in_errors
def k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(lhs: Pair, rhs: Pair, out: Tensor, batch_sizes: Sequence[int]) -> None:
    """`k_grouped_fp8_gemm_nt_contiguous`, added to `out`, with scales of [S, M] and [S, N] and lengths in a list."""
    call = "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt"
    a, a_scales = _tensors_of(call, "lhs", lhs)
    b, b_scales = _tensors_of(call, "rhs", rhs)
    check_integers(call, "batch_sizes", batch_sizes)
    if not all(0 <= size < _INT32_LIMIT for size in batch_sizes):
        raise RuntimeError(f"{call}: batch_sizes is {list(batch_sizes)}. Pass lengths from 0 to {_INT32_LIMIT - 1}.")
    layout = _int32_tensor(batch_sizes, a.device)
    _C.k_grouped_fp8_gemm_nt_contiguous(
        (a.flatten(), a_scales.t()), (b.flatten(), b_scales.t()), out, batch_sizes, layout, out
    )


def get_col_major_tma_aligned_tensor(x: torch.Tensor) -> torch.Tensor:
    """`get_mn_major_tma_aligned_tensor`, for any dtype."""
    if not isinstance(x, torch.Tensor) or x.dtype == torch.float32:
        return get_mn_major_tma_aligned_tensor(x)
    if x.dim() not in (2, 3):
        raise RuntimeError(
            f"get_col_major_tma_aligned_tensor: x has shape {list(x.shape)}. Pass [mn, S] or [G, mn, S]."
        )
    pitch = get_tma_aligned_size(x.shape[-2], x.element_size())
    strides = (pitch * x.shape[-1], 1, pitch)[-x.dim() :]
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def _tensors_of(call: str, name: str, pair: Pair) -> tuple[torch.Tensor, torch.Tensor]:
    data, scales = split_pair(call, name, pair)
    for part, tensor in (("data", data), ("scales", scales)):
        check_torch_tensor(call, f"{name}'s {part}", tensor)
    return data, scales


def _with_scales_by_row(data: torch.Tensor, scales: torch.Tensor) -> Pair:
    is_by_block = data.dim() == 2 and scales.shape == (ceil_div(data.shape[1], _SCALE_BLOCK), data.shape[0])
    return data, scales.t() if is_by_block else scales


def _int32_tensor(values: Sequence[int], device: torch.device) -> torch.Tensor:
    """Never waits for the GPU."""
    if device.type == "cuda" and values and (torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()):
        # A captured copy would read freed memory of the host's at each replay.
        return torch.stack([torch.full((), value, dtype=torch.int32, device=device) for value in values])
    return torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
