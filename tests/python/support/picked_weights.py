"""GEMMs that list their FP4 weights, so that any change to one shows whatever its scale."""

import torch

from support.data import FP4, FP8, ExactData
from support.ue8m0 import as_floats


def assert_same_values(result, expected):
    """NaN counts as a value."""
    rounded = expected.to(result.dtype)
    torch.testing.assert_close(result, rounded, rtol=0, atol=0, equal_nan=True)


class PickedWeights(ExactData):
    """Each row of `a` has a single 1, so that the GEMM lists weights. `bytes_for` gives their scales."""

    def __init__(self, device, seed, bytes_for):
        super().__init__(device, seed)
        self.bytes_for = bytes_for

    def quantized(self, shape, block, dtype=FP8):
        data, scales = super().quantized(shape, block, dtype)
        if dtype == FP4:
            return data, as_floats(self.bytes_for(self._integers, scales.shape).to(torch.uint8)).float()
        picked = (self._integers(0, 31, shape[:-1]) + 32 * torch.arange(shape[-2], device=data.device)) % shape[-1]
        return torch.nn.functional.one_hot(picked.long(), shape[-1]).to(dtype), torch.ones_like(scales)

    def judge(self, result, expected, inputs=FP8):
        assert_same_values(result, expected)


def every_byte(integers, shape):
    """Row i has byte i in one of its blocks."""
    scales = integers(127, 127, shape)
    rows = torch.arange(shape[-2], device=scales.device)
    scales[..., rows, rows % shape[-1]] = rows.float()
    return scales


def rows_of_one_byte(integers, shape):
    zeros = integers(0, 0, shape)
    return zeros + torch.arange(shape[-2], device=zeros.device)[:, None]


def any_bytes(integers, shape):
    return integers(0, 254, shape)


def spread_by(width):
    """Bytes that are all within `width` of their row's least, and often at either end."""
    return lambda integers, shape: (
        integers(0, 254 - width, [*shape[:-1], 1]) + (integers(-width, 2 * width, shape).clamp(0, width))
    )
