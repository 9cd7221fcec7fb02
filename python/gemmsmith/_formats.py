"""The bits of FP4 data and of packed UE8M0 scales, in plain PyTorch, which is imported on first use."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

E4M3_MAX = 448.0
E2M1_MAX = 6.0
MANTISSA_BITS = 23
SCALES_PER_WORD = 4
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between 0, 0.5, 1, 1.5, 2, 3, 4 and 6
_E2M1_SIGN = 8


def holds_fp4(data: torch.Tensor) -> bool:
    """Whether quantised data has two values in a byte."""
    import torch

    return data.dtype in (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)


def encode_e2m1(values: torch.Tensor) -> torch.Tensor:
    """The nearest code to each value, as uint8. Ties round toward zero, and there is no -0."""
    import torch

    magnitudes = values.abs()
    codes = torch.zeros_like(values, dtype=torch.uint8)
    for midpoint in _E2M1_MIDPOINTS:
        codes += magnitudes > midpoint
    return torch.where(values < -_E2M1_MIDPOINTS[0], codes + _E2M1_SIGN, codes)


def decode_e2m1(codes: torch.Tensor) -> torch.Tensor:
    """The FP32 value of each code. Code 8 gives +0."""
    import torch

    exponent = (codes >> 1) & 3
    mantissa = codes & 1
    quarters = torch.where(exponent == 0, 2 * mantissa, (2 + mantissa) << exponent).float()
    return torch.where(codes > _E2M1_SIGN, -quarters, quarters) / 4


def pack_codes(codes: torch.Tensor) -> torch.Tensor:
    """Codes [..., 2n] as int8 [..., n], with the even column in the low half of each byte."""
    import torch

    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(torch.int8)


def unpack_codes(packed: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_codes`."""
    import torch

    pairs = packed.view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def pack_exponents(scales: torch.Tensor) -> torch.Tensor:
    """The exponents of FP32 scales, four to an int32 with the first in the lowest byte. 1.0 fills the last word."""
    import torch

    if spare := -scales.shape[-1] % SCALES_PER_WORD:
        scales = torch.cat((scales, scales.new_ones((*scales.shape[:-1], spare))), dim=-1)
    words = scales.new_empty((*scales.shape[:-1], scales.shape[-1] // SCALES_PER_WORD), dtype=torch.int32)
    words.view(torch.uint8).copy_(scales.view(torch.int32) >> MANTISSA_BITS)
    return words


def unpack_exponents(words: torch.Tensor) -> torch.Tensor:
    """int32 [..., p], or bytes [..., 4p], as the FP32 scales [..., 4p] that have those exponents."""
    import torch

    exponents = words.unsqueeze(-1).view(torch.uint8).flatten(-2).contiguous()
    return (exponents.int() << MANTISSA_BITS).view(torch.float32)


def decode_ue8m0(exponents: torch.Tensor) -> torch.Tensor:
    """Words or plain bytes as the products read them, in FP32: 0 stands for 2^-127, and 255 for NaN."""
    scales = unpack_exponents(exponents)
    return scales.clamp_min(2.0**-127).masked_fill(scales.isinf(), math.nan)
