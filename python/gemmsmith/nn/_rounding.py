"""Writes new values into a weight that is already quantised."""

from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith._ops import formats
from gemmsmith._ops.quantize import split_blocks
from gemmsmith.nn._checkpoint import in_fp32
from gemmsmith.nn._formats import BYTES, FP8, block_of, quantize_like, spread, values_of

_TOLERATED_BIAS = 0.1  # the share of a block's change that rounding to nearest may drop or add


class _Grid(NamedTuple):
    """The values of a data type."""

    least_normal: float
    steps: int  # between two powers of two
    largest: float


_E4M3 = _Grid(2.0**-6, 8, formats.E4M3_MAX)
_E2M1 = _Grid(1.0, 2, formats.E2M1_MAX)


def requantize(values: Tensor, data: Tensor, scales: Tensor) -> None:
    """Quantises `values` into the pair. A block that they do not change keeps its bits.

    The old values lie on the data type's grid, so rounding to nearest would undo a change of under 3% in E4M3, which is
    the size of a trained adapter's. Such a block is rounded stochastically, which keeps the change on average.
    """
    if values.numel() == 0:
        return
    is_fp4, block = formats.holds_fp4(data), block_of((data, scales))
    grid = _E2M1 if is_fp4 else _E4M3

    def block_sums(x: Tensor) -> Tensor:
        return split_blocks(x.float(), block).sum((-3, -1))

    def for_elements(of_blocks: Tensor) -> Tensor:
        return spread(of_blocks, block, values.shape)

    old = values_of((data, scales))
    differs = values != old.to(values.dtype)
    wanted = torch.where(differs, values.float(), old)
    nearest_data, new_scales = quantize_like(wanted, (data, scales))
    nearest, old_codes = _codes(nearest_data), _codes(data)

    old_factors, factors = in_fp32(scales), in_fp32(new_scales)
    scaled, change = wanted / for_elements(factors), (wanted - old) / for_elements(factors)
    rounding = (formats.decode_e2m1(nearest) if is_fp4 else nearest_data.float()) - scaled
    is_biased = block_sums(rounding * change).abs() > _TOLERATED_BIAS * block_sums(change * change)
    # A block that rounds to its old bits may be getting the values that it was quantised from, so it is not dithered.
    # That cannot be told in the MX formats, whose small blocks mostly do so after an adapter's change too.
    if scales.dtype != BYTES:
        is_biased &= block_sums(nearest != old_codes) > 0
    # The old scale keeps most values near the grid, if it clips no more than a step and wastes no more than a bit.
    fits = (factors <= old_factors * (1 + 0.5 / grid.steps)) & (2 * factors >= old_factors)
    new_scales = torch.where(is_biased & fits, scales, new_scales)
    dithered = _round_stochastically(wanted / for_elements(in_fp32(new_scales)), grid)
    dithered = formats.encode_e2m1(dithered) if is_fp4 else _codes(dithered.to(FP8))
    rounded = torch.where(for_elements(is_biased), dithered, nearest)

    is_changed = block_sums(differs) > 0
    codes = torch.where(for_elements(is_changed), rounded, old_codes)
    data.copy_((formats.pack_codes(codes) if is_fp4 else codes).view(data.dtype))
    scales.copy_(torch.where(is_changed, new_scales, scales))


def _round_stochastically(x: Tensor, grid: _Grid) -> Tensor:
    """The dither is a hash of each value and its place, so ranks agree, and no generator's state moves."""
    bits = x.view(torch.int32)
    step = (bits & formats.EXPONENT_MASK).view(torch.float32).clamp_min(grid.least_normal) / grid.steps
    rows, columns = (torch.arange(size, dtype=torch.int32, device=x.device) for size in x.shape[-2:])
    state = bits + rows[:, None] * len(columns) + columns
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        state = (state ^ (state >> 15)) * multiplier
    dither = ((state >> 16) & 0xFFFF) / 0x10000
    return ((x / step + dither).floor() * step).clamp(-grid.largest, grid.largest)


def _codes(data: Tensor) -> Tensor:
    """A byte for each element."""
    return formats.unpack_codes(data) if formats.holds_fp4(data) else data.view(BYTES)
