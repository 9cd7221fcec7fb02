"""The formats in which a layer holds a weight. The shapes and dtypes of a pair say which one it is in.

Data is E4M3 [..., N, K], or MXFP4 as uint8 [..., N, K / 2]. Scales have as many dimensions as the data. They are FP32,
but those of the MX formats stay UE8M0 bytes, since floats would add a bit to every element.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gemmsmith._ops import formats
from gemmsmith._ops.quantize import MX_BLOCK, TOKEN_BLOCK, WEIGHT_BLOCK, dequantize, quantize
from gemmsmith._ops.weight_formats import SMALL_BLOCK

FP8 = torch.float8_e4m3fn
BYTES = torch.uint8

Pair = tuple[Tensor, Tensor]
Block = tuple[int, int]


def shape_of(data: Tensor) -> torch.Size:
    """That of the values."""
    return torch.Size((*data.shape[:-1], formats.columns_of(data))) if formats.holds_fp4(data) else data.shape


def grid_of(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    """The shape of the scales."""
    return [*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])]


def blocks_for(data: Tensor) -> list[Block]:
    """Those that the data may have. Two of them give the same grid only if they also cover the same elements."""
    if formats.holds_fp4(data):
        return [MX_BLOCK]
    rows, columns = max(data.shape[-2], 1), max(data.shape[-1], 1)
    return [WEIGHT_BLOCK, (rows, columns), (1, columns), SMALL_BLOCK, TOKEN_BLOCK, MX_BLOCK]


def block_of(pair: Sequence[Tensor]) -> Block:
    data, scales = pair
    if scales.dtype == BYTES:
        return MX_BLOCK
    for block in blocks_for(data):
        if grid_of(shape_of(data), block) == list(scales.shape):
            return block
    raise RuntimeError(
        f"nn.QuantizedWeight: its scales are {list(scales.shape)}, which fits no format of {list(shape_of(data))}. "
        "Give the layer both tensors of one weight."
    )


def have_one_format(pair: Sequence[Tensor], other: Sequence[Tensor]) -> bool:
    return all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in zip(pair, other, strict=True))


def format_name(pair: Sequence[Tensor]) -> str:
    data, scales = pair
    if scales.dtype == BYTES:
        return "MXFP4" if formats.holds_fp4(data) else "MXFP8"
    rows, columns = block = block_of(pair)
    if block != WEIGHT_BLOCK and columns == data.shape[-1]:
        return "FP8 per channel" if rows == 1 else "FP8 per tensor"
    return f"FP8 in {rows}x{columns} blocks"


def values_of(pair: Sequence[Tensor]) -> Tensor:
    """In FP32."""
    return dequantize(pair, block_of(pair))


def quantize_mx(values: Tensor, *, fp4: bool) -> Pair:
    data, scales = quantize(values, MX_BLOCK, ue8m0=True, fp4=fp4)
    return data.view(BYTES) if fp4 else data, formats.encode_ue8m0(scales)


def quantize_like(values: Tensor, pair: Sequence[Tensor]) -> Pair:
    if pair[1].dtype == BYTES:
        return quantize_mx(values, fp4=formats.holds_fp4(pair[0]))
    return quantize(values.detach(), block_of(pair))


def spread(of_blocks: Tensor, block: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Repeats each element over a block, and crops the last two dimensions to those of `shape`."""
    rows, columns = shape[-2:]
    return of_blocks.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]


def transposed(pair: Sequence[Tensor]) -> Pair:
    """Turns [..., K, N], as some families store a weight, into [..., N, K], or back. FP4 is always paired along K."""
    data, scales = pair
    if formats.holds_fp4(data) or data.dim() < 2:
        return data, scales
    return data.mT.contiguous(), scales.mT.contiguous() if scales.dim() == data.dim() else scales
