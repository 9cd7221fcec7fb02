"""Which format a layer's weight is in, by the rule of src/ops/args/weight_format.cpp."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from gemmsmith._ops.formats import SCALES_PER_WORD, columns_of, holds_fp4, is_prepacked
from gemmsmith._ops.quantize import MX_BLOCK, TOKEN_BLOCK, WEIGHT_BLOCK

if TYPE_CHECKING:
    import torch

SMALL_BLOCK = (32, 32)
_HOPPER = (9, 0)


def weight_block(data: torch.Tensor, scales: torch.Tensor) -> tuple[int, int] | None:
    """The rows and columns that share a scale, in a pair that a layer takes. None if the scales fit no block.

    The compiler traces this.
    """
    import torch

    if is_prepacked(data):
        return MX_BLOCK
    rows, columns = max(data.shape[-2], 1), max(columns_of(data), 1)
    if scales.dim() < data.dim():
        return (1 if scales.shape == data.shape[:-1] else rows), columns
    whole = [(rows, columns), (1, columns)] if scales.is_floating_point() and scales.itemsize > 1 else []
    of_fp8 = [WEIGHT_BLOCK, *whole, TOKEN_BLOCK, MX_BLOCK, SMALL_BLOCK, (WEIGHT_BLOCK[0], MX_BLOCK[1])]
    per_element = SCALES_PER_WORD if scales.dtype == torch.int32 else 1
    for height, width in [MX_BLOCK, TOKEN_BLOCK] if holds_fp4(data) else of_fp8:
        span = width * per_element
        if scales.shape[-2] == (rows + height - 1) // height and scales.shape[-1] == (columns + span - 1) // span:
            return height, width
    return None


def takes_mxfp8_tokens(weight: Any) -> bool:
    """Whether this is a pair of FP8 in blocks of 32 along K, for which a layer quantises its input to MXFP8."""
    import torch

    if not isinstance(weight, tuple | list) or len(weight) != 2:
        return False
    data, scales = weight
    if not isinstance(data, torch.Tensor) or not isinstance(scales, torch.Tensor) or data.dim() < 2 or holds_fp4(data):
        return False
    block = weight_block(data, scales)
    return block is not None and block[1] == MX_BLOCK[1] and data.shape[-1] > MX_BLOCK[1]


def packing_pays(device: torch.device) -> bool:
    """For MXFP4. Every GPU but Hopper, and the portable kernels, would unpack the weight in each call."""
    import torch

    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == _HOPPER
    return is_hopper and not os.environ.get("GEMMSMITH_BACKEND")
