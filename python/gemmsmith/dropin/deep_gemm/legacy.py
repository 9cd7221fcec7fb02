"""DeepGEMM's Triton kernels for BF16, as a gather in PyTorch and then a grouped GEMM. Nothing waits for the GPU.

A wrong shape or dtype raises AssertionError, as it does there. An index that names no row counts as negative.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

import gemmsmith
from deep_gemm._legacy_checks import Check
from gemmsmith._ffi import native
from gemmsmith._torch.decorator import operator

__all__ = [
    "a_fused_k_grouped_bf16_gemm_tn_contiguous_tl",
    "a_fused_m_grouped_bf16_gemm_nn_contiguous_tl",
    "a_fused_m_grouped_bf16_gemm_nt_contiguous_tl",
    "b_fused_k_grouped_bf16_gemm_tn_contiguous_tl",
    "m_grouped_bf16_gemm_nn_contiguous_tl",
    "m_grouped_bf16_gemm_nt_contiguous_tl",
]

# Profiles find the kernels by the names of the originals.
_M_GROUPED_KERNEL = "m_grouped_bf16_gemm_contiguous_tl_impl"
_A_FUSED_KERNEL = "a_fused_k_grouped_bf16_gemm_contiguous_tl_impl"
_B_FUSED_KERNEL = "b_fused_k_grouped_bf16_gemm_contiguous_tl_impl"


@operator(writes="d")
def m_grouped_bf16_gemm_nt_contiguous_tl(a: Tensor, b: Tensor, d: Tensor, m_indices: Tensor) -> None:
    """Writes `a[i] @ b[m_indices[i]].T` into `d[i]`, or zeros where the index is -1."""
    Check("m_grouped_bf16_gemm_nt_contiguous_tl").m_grouped(a, "M K", b, "G N K", d, m_indices)
    _multiply_rows(a, b, d, m_indices)


@operator(writes="d")
def m_grouped_bf16_gemm_nn_contiguous_tl(a: Tensor, b: Tensor, d: Tensor, m_indices: Tensor) -> None:
    """The nt call with `b` given as [G, K, N]."""
    Check("m_grouped_bf16_gemm_nn_contiguous_tl").m_grouped(a, "M K", b, "G K N", d, m_indices)
    _multiply_rows(a, b.mT, d, m_indices)


@operator(writes="d")
def a_fused_m_grouped_bf16_gemm_nt_contiguous_tl(a: Tensor, b: Tensor, d: Tensor, mappings: Sequence[Tensor]) -> None:
    """With `mappings = (m_indices, m_row_indices)`, row `i` uses `a[m_row_indices[i]]`, or zeros for a negative."""
    Check("a_fused_m_grouped_bf16_gemm_nt_contiguous_tl").fused_m_grouped(a, b, "G N K", d, mappings)
    _multiply_gathered_rows(a, b, d, *mappings)


@operator(writes="d")
def a_fused_m_grouped_bf16_gemm_nn_contiguous_tl(a: Tensor, b: Tensor, d: Tensor, mappings: Sequence[Tensor]) -> None:
    """The nt call with `b` given as [G, K, N]."""
    Check("a_fused_m_grouped_bf16_gemm_nn_contiguous_tl").fused_m_grouped(a, b, "G K N", d, mappings)
    _multiply_gathered_rows(a, b.mT, d, *mappings)


@operator(writes="d")
def a_fused_k_grouped_bf16_gemm_tn_contiguous_tl(
    a: Tensor, b: Tensor, d: Tensor, handle: Sequence[Tensor], acc: bool
) -> None:
    """Writes the sum of `outer(a[k_indices[k]], b[k])` over `k_start[g] <= k < k_end[g]` into `d[g]`.

    Args:
        handle: `(k_indices, k_start, k_end)`. A `k` whose index is negative is skipped, whatever `b[k]` holds. The
            ranges may come in any order and leave gaps. They may overlap too, but on a GPU a group gets NaN once their
            lengths add up to more than K.
        acc: Adds to `d`.
    """
    Check("a_fused_k_grouped_bf16_gemm_tn_contiguous_tl").k_grouped(a, "rows M", b, "K N", d, handle)
    a_rows, b_rows, lengths = _gather_groups(a, b, *handle)
    with _kernel_named(_A_FUSED_KERNEL):
        gemmsmith.k_grouped_bf16_gemm_tn_contiguous(a_rows, b_rows, d, None, lengths, d if acc else None)


@operator(writes="d")
def b_fused_k_grouped_bf16_gemm_tn_contiguous_tl(
    a: Tensor, b: Tensor, d: Tensor, handle: Sequence[Tensor], acc: bool
) -> None:
    """The `a_fused` call with `outer(a[k], b[k_indices[k]])`."""
    Check("b_fused_k_grouped_bf16_gemm_tn_contiguous_tl").k_grouped(a, "K M", b, "rows N", d, handle)
    b_rows, a_rows, lengths = _gather_groups(b, a, *handle)
    with _kernel_named(_B_FUSED_KERNEL):
        gemmsmith.k_grouped_bf16_gemm_tn_contiguous(a_rows, b_rows, d, None, lengths, d if acc else None)


def _multiply_rows(a: Tensor, b: Tensor, d: Tensor, m_indices: Tensor) -> None:
    with _kernel_named(_M_GROUPED_KERNEL):
        gemmsmith.m_grouped_bf16_gemm_nt_contiguous(a, b, d, m_indices.contiguous())


def _multiply_gathered_rows(a: Tensor, b: Tensor, d: Tensor, m_indices: Tensor, rows: Tensor) -> None:
    _multiply_rows(_gather(a, rows, _names_a_row(a, rows), a.new_zeros(())), b, d, m_indices)


def _gather_groups(
    indexed: Tensor, direct: Tensor, k_indices: Tensor, k_start: Tensor, k_end: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's rows of both operands, with the groups back to back, and their lengths."""
    k = len(k_indices)
    if k == 0 or len(k_start) == 0:
        return indexed[:0], direct[:0], torch.zeros_like(k_start)
    starts = k_start.clamp(0, k)
    lengths = (k_end.clamp(0, k) - starts).clamp_min(0)

    # A group that does not fit into the gathered rows gets one row of NaN, so that its result is visibly wrong.
    room = _room_for(lengths, k)
    is_cut = (lengths.cumsum(0) > room) & (lengths > 0)
    lengths = lengths.masked_fill(is_cut, 1)
    places = torch.arange(room + len(lengths), device=direct.device)

    # Places past the last group are given to it. The GEMM never reads them.
    ends = lengths.cumsum(0)
    groups = torch.searchsorted(ends, places, right=True).clamp_max(len(lengths) - 1)
    direct_rows = (places + (starts + lengths - ends)[groups]).clamp_max(k - 1)
    indexed_rows = k_indices[direct_rows]

    # Both sides of a skipped row are cleared, since either may hold NaN.
    is_kept = _names_a_row(indexed, indexed_rows) & ~is_cut[groups]
    filler = direct.new_zeros(len(places), 1).masked_fill(is_cut[groups, None], math.nan)
    return _gather(indexed, indexed_rows, is_kept, filler), _gather(direct, direct_rows, is_kept, filler), lengths


def _room_for(lengths: Tensor, k: int) -> int:
    """The rows to gather. A GPU's lengths cannot be read without waiting, but K holds any that do not overlap."""
    return int(lengths.sum()) if lengths.is_cpu else k


def _names_a_row(matrix: Tensor, rows: Tensor) -> Tensor:
    return (rows >= 0) & (rows < len(matrix))


def _gather(matrix: Tensor, rows: Tensor, is_kept: Tensor, filler: Tensor) -> Tensor:
    """`matrix[rows]`, with `filler` in the rows that are not kept."""
    if len(matrix) == 0:
        return filler.expand(len(rows), matrix.shape[1]).contiguous()
    gathered = matrix.detach().index_select(0, rows.clamp(0, len(matrix) - 1))
    return torch.where(is_kept[:, None], gathered, filler, out=gathered)


@contextmanager
def _kernel_named(name: str) -> Iterator[None]:
    native.set_kernel_name(name)
    try:
        yield
    finally:
        native.set_kernel_name("")
