"""Writes new values into a weight that is already quantised."""

import torch
from torch import Tensor

from gemmsmith._ops.formats import E4M3_MAX, EXPONENT_MASK
from gemmsmith._ops.quantize import WEIGHT_BLOCK, dequantize, quantize, split_blocks

_TOLERATED_BIAS = 0.1  # the share of a block's change that rounding to nearest may drop or add
_E4M3_LEAST_NORMAL = 2.0**-6
_E4M3_STEPS = 8  # between two powers of two


def requantize(values: Tensor, data: Tensor, scales: Tensor) -> None:
    """Quantises `values` into the pair. A block that they do not change keeps its bits.

    The old values lie on E4M3's grid, so rounding to nearest would undo a change of under 3%, which is the size of a
    trained adapter's. Such a block is rounded stochastically, which keeps the change on average.
    """
    if values.numel() == 0:
        return
    old = dequantize((data, scales), WEIGHT_BLOCK)
    differs = values != old.to(values.dtype)
    wanted = torch.where(differs, values.float(), old)
    nearest, new_scales = quantize(wanted, WEIGHT_BLOCK)

    factors = _spread(new_scales, data)
    scaled, change = wanted / factors, (wanted - old) / factors
    is_biased = _block_sums((nearest.float() - scaled) * change).abs() > _TOLERATED_BIAS * _block_sums(change * change)
    # A block that rounds to its old bits may be getting the values that it was quantised from, so it is not dithered.
    is_biased &= _block_sums(_bytes(nearest) != _bytes(data)) > 0
    # The old scale keeps most values near the grid, if it clips no more than a step and wastes no more than a bit.
    fits = (new_scales <= scales * (1 + 0.5 / _E4M3_STEPS)) & (2 * new_scales >= scales)
    new_scales = torch.where(is_biased & fits, scales, new_scales)
    dithered = _round_stochastically(wanted / _spread(new_scales, data))
    rounded = torch.where(_spread(is_biased, data), _bytes(dithered), _bytes(nearest))

    is_changed = _block_sums(differs) > 0
    data.copy_(torch.where(_spread(is_changed, data), rounded, _bytes(data)).view(data.dtype))
    scales.copy_(torch.where(is_changed, new_scales, scales))


def _round_stochastically(x: Tensor) -> Tensor:
    """The dither is a hash of each value and its place, so ranks agree, and no generator's state moves."""
    bits = x.view(torch.int32)
    step = (bits & EXPONENT_MASK).view(torch.float32).clamp_min(_E4M3_LEAST_NORMAL) / _E4M3_STEPS
    rows, columns = (torch.arange(size, dtype=torch.int32, device=x.device) for size in x.shape[-2:])
    state = bits + rows[:, None] * len(columns) + columns
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        state = (state ^ (state >> 15)) * multiplier
    dither = ((state >> 16) & 0xFFFF) / 0x10000
    return ((x / step + dither).floor() * step).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def _bytes(data: Tensor) -> Tensor:
    return data.view(torch.uint8)


def _block_sums(x: Tensor) -> Tensor:
    return split_blocks(x.float(), WEIGHT_BLOCK).sum((-3, -1))


def _spread(of_blocks: Tensor, data: Tensor) -> Tensor:
    """Each block's value, for each of its elements."""
    (height, width), (rows, columns) = WEIGHT_BLOCK, data.shape[-2:]
    return of_blocks.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
