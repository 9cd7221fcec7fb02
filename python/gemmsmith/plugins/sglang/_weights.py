"""The form of weights that the plug-in takes."""

from collections.abc import Sequence

import torch

BLOCK = 128
NOT_BLOCK_FP8 = "not block FP8"


def blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def weight_refusal(weight: torch.Tensor, scales: torch.Tensor, block: Sequence[int] | None) -> str | None:
    """Why this is not E4M3 with a checkpoint's FP32 scales in blocks of 128x128. None if it is."""
    if block is None or weight.dtype != torch.float8_e4m3fn:
        return NOT_BLOCK_FP8
    if list(block) != [BLOCK, BLOCK]:
        return f"blocks of {block[0]}x{block[1]}"
    *experts, rows, columns = weight.shape
    if scales.dtype != torch.float32 or tuple(scales.shape) != (*experts, blocks(rows), blocks(columns)):
        return "the scales are not one FP32 for each block"
    return None
