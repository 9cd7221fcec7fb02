"""Allocates the results of the native quantisers and dequantiser, and calls them. PyTorch is imported on first use."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gemmsmith._ffi import native
from gemmsmith._ops import formats

if TYPE_CHECKING:
    import torch

_BLOCKS = {(1, 128), (1, 32), (128, 1), (32, 1), (128, 128)}
_FP4_BLOCKS = {(1, 128), (1, 32)}
_DEQUANTIZED_BLOCKS = {*_FP4_BLOCKS, (1, 16)}
_ROW_ALIGNMENT = 128  # TMA needs only 16 bytes, but a row that starts on a cache line is written fastest
_SCALE_ALIGNMENT = 4


def can_quantize(x: torch.Tensor, block: Sequence[int], fp4: bool = False) -> bool:
    """Whether there is native code for this tensor and block."""
    import torch

    return (
        tuple(block) in (_FP4_BLOCKS if fp4 else _BLOCKS)
        and x.dtype in (torch.bfloat16, torch.float16, torch.float32)
        and _is_reachable(x)
    )


def can_dequantize(data: torch.Tensor, scales: torch.Tensor, block: Sequence[int]) -> bool:
    """Whether there is native code for this pair and block, and autograd need not follow the product."""
    from gemmsmith._torch.autograd import is_tracked

    return (
        formats.holds_fp4(data)
        and tuple(block) in _DEQUANTIZED_BLOCKS
        and _is_reachable(data)
        and not (is_tracked(data) or is_tracked(scales))
    )


def _is_reachable(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and _has_kernels(tensor.get_device()))


@functools.cache
def _has_kernels(device: int) -> bool:
    import torch

    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def empty_pair(
    like: torch.Tensor,
    shape: Sequence[int],
    block: Sequence[int],
    *,
    aligned: bool,
    packed_scales: bool = False,
    fp4: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Uninitialised `(data, scales)` for quantising a tensor of this shape, on the device of `like`."""
    import torch

    *leading, rows, columns = shape
    row_blocks = (rows + block[0] - 1) // block[0]
    column_blocks = (columns + block[1] - 1) // block[1]
    if packed_scales:
        column_blocks = (column_blocks + formats.SCALES_PER_WORD - 1) // formats.SCALES_PER_WORD
    data_shape = (*leading, rows, columns // 2 if fp4 else columns)
    data_dtype = torch.int8 if fp4 else torch.float8_e4m3fn
    if aligned:
        data = _empty_padded(like, data_shape, _ROW_ALIGNMENT, data_dtype)
    else:
        data = like.new_empty(data_shape, dtype=data_dtype)
    scale_dtype = torch.int32 if packed_scales else torch.float32
    if packed_scales or (aligned and block[0] == 1):
        return data, _empty_padded(like, (*leading, column_blocks, row_blocks), _SCALE_ALIGNMENT, scale_dtype).mT
    return data, like.new_empty((*leading, row_blocks, column_blocks), dtype=scale_dtype)


def _empty_padded(like: torch.Tensor, shape: Sequence[int], multiple: int, dtype: torch.dtype) -> torch.Tensor:
    """A tensor whose rows lie a multiple of so many elements apart."""
    padded = like.new_empty((*shape[:-1], (shape[-1] + multiple - 1) // multiple * multiple), dtype=dtype)
    return padded.as_strided(shape, padded.stride())  # a slice would restrict an exported program's sizes


def quantize_into(
    call: str,
    x: torch.Tensor,
    results: Sequence[torch.Tensor],
    block: Sequence[int],
    ue8m0: bool,
    *,
    swiglu: bool = False,
    activation_clamp: float | None = None,
) -> None:
    """Quantises `x` into `results`: a pair from `empty_pair`, optionally followed by the pair for its transpose."""
    if x.dim() > 3:
        x = x.flatten(0, -3)
        results = [result.flatten(0, -3) for result in results]
    transposed = results[2:] or (None, None)
    native.quantize(call, x, *results[:2], *transposed, *block, bool(ue8m0), swiglu, activation_clamp)


def dequantize_fp4(data: torch.Tensor, scales: torch.Tensor, block: Sequence[int]) -> torch.Tensor:
    """The FP32 values of a pair that `can_dequantize`."""
    import torch

    values = data.new_empty((*data.shape[:-1], 2 * data.shape[-1]), dtype=torch.float32)
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    tensors = [data.view(torch.uint8), scales.float() if scales.is_floating_point() else scales, values]
    if data.dim() > 3:
        tensors = [tensor.flatten(0, -3) for tensor in tensors]
    native.dequantize(*tensors[:2], block[1], tensors[2])
    return values
