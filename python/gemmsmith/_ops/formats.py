"""The bits of FP4 data and of packed UE8M0 scales, in plain PyTorch, which is imported on first use."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

E4M3_MAX = 448.0
E2M1_MAX = 6.0
MANTISSA_BITS = 23
EXPONENT_MASK = 0xFF << MANTISSA_BITS
SCALES_PER_WORD = 4
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between 0, 0.5, 1, 1.5, 2, 3, 4 and 6
_E2M1_SIGN = 8
_BYTES_OF_MXFP4_BLOCK = 16


def holds_fp4(data: torch.Tensor) -> bool:
    """Whether quantised data has two values in a byte."""
    import torch

    return data.dtype in (torch.int8, torch.uint8, torch.float4_e2m1fn_x2) or is_prepacked(data)


def is_prepacked(data: torch.Tensor) -> bool:
    """Whether it is the data that `pack_weight` returns, with eight values in an int32."""
    import torch

    return data.dtype == torch.int32


def columns_of(data: torch.Tensor) -> int:
    """How many values a row of quantised data holds."""
    return data.shape[-1] * (2 * data.itemsize if holds_fp4(data) else 1)


def with_flat_blocks(pair: Any) -> Any:
    """Gives MXFP4 data [..., N, K / 32, 16], as gpt-oss stores it, the shape [..., N, K / 2]. Other pairs stay."""
    if not isinstance(pair, (tuple, list)) or len(pair) != 2 or not hasattr(pair[0], "is_floating_point"):
        return pair
    data, scales = pair
    if data.ndim < 3 or data.ndim != getattr(scales, "ndim", 0) + 1 or not holds_fp4(data) or is_prepacked(data):
        return pair
    return (data.flatten(-2), scales) if data.shape[-1] == _BYTES_OF_MXFP4_BLOCK else pair


def widen_whole_scales(data: Any, scales: Any) -> Any:
    """A weight's per-channel or per-tensor scales in FP32, which is exact. Any others are returned as they are."""
    import torch

    if not isinstance(scales, torch.Tensor) or scales.dtype not in (torch.bfloat16, torch.float16):
        return scales
    spans_k = scales.dim() < data.dim() or scales.shape[-2:] in ((1, 1), (data.shape[-2], 1))
    return scales.float() if spans_k else scales


def with_full_rank(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Per-channel or per-tensor scales of `data` [..., N, K] as [..., N, 1] or [..., 1, 1]. Others stay as they are."""
    if scales.dim() >= data.dim():
        return scales
    if scales.shape == data.shape[:-1]:
        return scales[..., None]
    if scales.shape == data.shape[:-2]:
        return scales[..., None, None]
    if scales.numel() == 1:
        return scales.reshape(()).expand(*data.shape[:-2], 1, 1).contiguous()
    return scales


def encode_e2m1(values: torch.Tensor) -> torch.Tensor:
    """The nearest code to each value, as uint8. Ties go to the even code, and there is no -0."""
    import torch

    magnitudes = values.abs()
    codes = torch.zeros_like(values, dtype=torch.uint8)
    for code_below, midpoint in enumerate(_E2M1_MIDPOINTS):
        codes += magnitudes >= midpoint if code_below % 2 else magnitudes > midpoint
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
    """The exponents of FP32 scales, four to an int32 with the first in the lowest byte. 1.0 fills the last word.

    Zero and 2^-127 become 0. Any other scale that is no power of two becomes 255, which is NaN.
    """
    import torch

    bits = pad_to_words(scales).view(torch.int32)
    is_exact = (bits & ~EXPONENT_MASK == 0) | (bits == 1 << (MANTISSA_BITS - 1))
    return pack_bytes(torch.where(is_exact, bits >> MANTISSA_BITS, 255).to(torch.uint8))


def pad_to_words(scales: torch.Tensor) -> torch.Tensor:
    """Appends scales of 1.0 up to a multiple of four."""
    import torch

    if spare := -scales.shape[-1] % SCALES_PER_WORD:
        return torch.cat((scales, scales.new_ones((*scales.shape[:-1], spare))), dim=-1)
    return scales


def pack_bytes(values: torch.Tensor) -> torch.Tensor:
    """uint8 [..., 4p] as int32 [..., p], with the first in the lowest byte."""
    import torch

    words = values.new_empty((*values.shape[:-1], values.shape[-1] // SCALES_PER_WORD), dtype=torch.int32)
    words.view(torch.uint8).copy_(values)
    return words


def unpack_bytes(words: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_bytes`. Bytes stay as they are."""
    import torch

    return words.unsqueeze(-1).view(torch.uint8).flatten(-2).contiguous()


def unpack_exponents(words: torch.Tensor) -> torch.Tensor:
    """int32 [..., p], or bytes [..., 4p], as the FP32 scales [..., 4p] that have those exponents."""
    import torch

    return (unpack_bytes(words).int() << MANTISSA_BITS).view(torch.float32)


def encode_ue8m0(scales: torch.Tensor) -> torch.Tensor:
    """The exponent of each FP32 scale, as uint8."""
    import torch

    return (scales.view(torch.int32) >> MANTISSA_BITS).to(torch.uint8)


def decode_ue8m0(exponents: torch.Tensor) -> torch.Tensor:
    """Words or plain bytes as the GEMMs read them, in FP32: 0 stands for 2^-127, and 255 for NaN."""
    scales = unpack_exponents(exponents)
    return scales.clamp_min(2.0**-127).masked_fill(scales.isinf(), math.nan)
