"""The forms of weights that the plug-in takes. `torch.compile` traces all of this."""

from collections.abc import Sequence

import torch

from gemmsmith.plugins._common import OTHER_FORMAT

BLOCK = 128
SMALL_BLOCK = 32
_FP4_DTYPES = (torch.int8, torch.uint8, torch.int32)  # the last is that of `pack_weight`


def blocks(size: int, block: int = BLOCK) -> int:
    return (size + block - 1) // block


def is_mxfp4(weight: torch.Tensor) -> bool:
    """For a weight of experts for which no option names an integer type."""
    return weight.dtype in _FP4_DTYPES


def weight_refusal(weight: torch.Tensor, scales: torch.Tensor | None, block: Sequence[int] | None) -> str | None:
    """Why this is not E4M3 [..., N, K] with FP32 scales for `block`, or with None for each channel or tensor."""
    if weight.dtype != torch.float8_e4m3fn or scales is None:
        return OTHER_FORMAT
    *experts, rows, columns = weight.shape
    if block is None:
        count = experts[0] if experts else 1
        is_whole = scales.dtype == torch.float32 and (scales.numel() == count or scales.numel() == count * rows)
        return None if is_whole else "the scales are not one FP32 for each channel or tensor"
    height, width = block
    if (height, width) not in ((BLOCK, BLOCK), (SMALL_BLOCK, SMALL_BLOCK), (1, SMALL_BLOCK)):
        return f"blocks of {height}x{width}"
    if scales.dtype != torch.float32 or tuple(scales.shape) != (*experts, blocks(rows, height), blocks(columns, width)):
        return "the scales are not one FP32 for each block"
    return None
