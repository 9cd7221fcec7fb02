"""Casts to FP8 and FP4, and UE8M0 scales, in plain PyTorch on any device. PyTorch is imported on first use.

The casts follow the rule of `gemmsmith.quantize`. Bad input raises AssertionError, as it does in DeepGEMM.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from gemmsmith._formats import (
    E4M3_MAX,
    MANTISSA_BITS,
    SCALES_PER_WORD,
    pack_codes,
    pack_exponents,
    unpack_codes,
    unpack_exponents,
)
from gemmsmith._quantize import dequantize, normalize, quantize_in_pytorch, round_up_to_power_of_two

if TYPE_CHECKING:
    import torch

__all__ = [
    "align",
    "cast_back_from_fp4",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "transpose_packed_fp4",
    "unpack_ue8m0_from_int",
]

_Count = TypeVar("_Count", int, "torch.Tensor")

_EXPONENT_MASK = 0xFF << MANTISSA_BITS


def ceil_div(x: _Count, y: int) -> _Count:
    """`x / y` rounded up, for an integer or a tensor of them."""
    return (x + y - 1) // y


def align(x: _Count, y: int) -> _Count:
    """`x` rounded up to a multiple of `y`, for an integer or a tensor of them."""
    return ceil_div(x, y) * y


def per_token_cast_to_fp8(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises `x` [m, n] in blocks of 1 x `gran_k`. `use_packed_ue8m0` packs the scales as `pack_ue8m0_to_int`."""
    call = "per_token_cast_to_fp8"
    _require_castable(call, x, gran_k)
    data, scales = quantize_in_pytorch(x, (1, gran_k), ue8m0=bool(use_ue8m0))
    if not use_packed_ue8m0:
        return data, scales
    _require_whole_words(call, scales)
    return data, pack_exponents(scales) if use_ue8m0 else pack_ue8m0_to_int(scales)


def per_channel_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises `x` [m, n] in blocks of `gran_k` x 1. `m` is a multiple of `gran_k`."""
    call = "per_channel_cast_to_fp8"
    _require_castable(call, x, gran_k)
    if x.shape[0] % gran_k:
        raise AssertionError(f"{call}: x has shape {list(x.shape)}. Pad its rows to a multiple of gran_k, {gran_k}.")
    return quantize_in_pytorch(x, (gran_k, 1), ue8m0=bool(use_ue8m0))


def per_block_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises `x` [m, n] in blocks of `gran_k` x `gran_k`."""
    _require_castable("per_block_cast_to_fp8", x, gran_k)
    return quantize_in_pytorch(x, (gran_k, gran_k), ue8m0=bool(use_ue8m0))


def per_custom_dims_cast_to_fp8(
    x: torch.Tensor, dims: Sequence[int], use_ue8m0: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises `x` with one scale for each index of `dims`. The scales have no dimension of size 1."""
    import torch

    rank = x.dim()
    if not all(-rank <= dim < rank for dim in dims):
        raise AssertionError(
            f"per_custom_dims_cast_to_fp8: dims is {tuple(dims)}, but x has shape {list(x.shape)}. List its dimensions."
        )
    kept = {dim % rank for dim in dims}
    # One more dimension is added and reduced, since `amax` takes an empty list to mean all of them.
    shared = [dim for dim in range(rank + 1) if dim not in kept]
    values, scales = normalize(x.detach().float().unsqueeze(-1), shared, E4M3_MAX, use_ue8m0)
    return values.squeeze(-1).to(torch.float8_e4m3fn).contiguous(), scales.squeeze().contiguous()


def per_token_cast_to_fp4(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises `x` [m, n] to E2M1 in blocks of 1 x `gran_k`. Ties round toward zero, and there is no -0.

    Returns:
        `(data, scales)`. The data is int8 [m, n / 2], with the even column in the low half of each byte. With
        `use_packed_ue8m0`, the scales are padded with 1.0 to whole words and packed as by `pack_ue8m0_to_int`.
    """
    call = "per_token_cast_to_fp4"
    _require_castable(call, x, gran_k)
    if x.shape[1] % 2:
        raise AssertionError(f"{call}: x has shape {list(x.shape)}, but a byte holds two columns. Pad it by one.")
    if use_packed_ue8m0 and not use_ue8m0:
        raise AssertionError(f"{call}: use_packed_ue8m0 is on, but only powers of two can be packed. Pass use_ue8m0.")
    data, scales = quantize_in_pytorch(x, (1, gran_k), ue8m0=bool(use_ue8m0), fp4=True)
    return data, pack_exponents(scales) if use_packed_ue8m0 else scales


def cast_back_from_fp4(
    packed: torch.Tensor, sf: torch.Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> torch.Tensor:
    """The FP32 [m, n] values that a result of `per_token_cast_to_fp4` stands for."""
    call = "cast_back_from_fp4"
    _require_packed_fp4(call, "packed", packed)
    _require_granularity(call, gran_k)
    scales = unpack_ue8m0_from_int(sf) if use_packed_ue8m0 else sf
    rows = packed.shape[0]
    blocks = ceil_div(2 * packed.shape[1], gran_k)
    if not scales.is_floating_point() or scales.dim() != 2 or scales.shape[0] != rows or scales.shape[1] < blocks:
        raise AssertionError(
            f"{call}: sf is {sf.dtype} {list(sf.shape)}, but packed needs {[rows, blocks]} scales. "
            "Pass the gran_k and use_packed_ue8m0 of the cast."
        )
    return dequantize((packed, scales[:, :blocks]), (1, gran_k))


def transpose_packed_fp4(a: torch.Tensor) -> torch.Tensor:
    """The transpose of FP4 data: int8 [m, n / 2] becomes contiguous [n, m / 2]."""
    call = "transpose_packed_fp4"
    _require_packed_fp4(call, "a", a)
    if a.shape[0] % 2:
        raise AssertionError(f"{call}: a has shape {list(a.shape)}, but a byte will hold two rows. Pad it by one.")
    return pack_codes(unpack_codes(a).T)


def ceil_to_ue8m0(x: torch.Tensor) -> torch.Tensor:
    """The least FP32 power of two that is at least `abs(x)`, kept within 2^-126 to 2^127."""
    return round_up_to_power_of_two(x.float().abs().clamp(2.0**-126, 2.0**127))


def pack_ue8m0_to_int(x: torch.Tensor) -> torch.Tensor:
    """The exponents of FP32 powers of two [..., 4p], as int32 [..., p] with the first in the lowest byte.

    Checking the values waits for the GPU, so it is left out while a graph is captured or compiled.
    """
    import torch

    call = "pack_ue8m0_to_int"
    if x.dtype != torch.float32:
        raise AssertionError(f"{call}: x has dtype {x.dtype}. Pass float32 scales.")
    _require_whole_words(call, x)
    is_captured = torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    if not is_captured and (x.view(torch.int32) & ~_EXPONENT_MASK).any():
        raise AssertionError(f"{call}: x holds a value that is no positive power of two. Round with ceil_to_ue8m0.")
    return pack_exponents(x)


def unpack_ue8m0_from_int(packed_sf: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_ue8m0_to_int`: int32 [..., p] becomes FP32 [..., 4p]."""
    import torch

    if packed_sf.dtype != torch.int32 or packed_sf.dim() == 0:
        raise AssertionError(
            f"unpack_ue8m0_from_int: packed_sf is {packed_sf.dtype} {list(packed_sf.shape)}. Pass int32 [..., p]."
        )
    return unpack_exponents(packed_sf)


def _require_castable(call: str, x: torch.Tensor, gran_k: int) -> None:
    if x.dim() != 2 or not x.is_floating_point():
        raise AssertionError(f"{call}: x is {x.dtype} {list(x.shape)}. Pass a floating-point matrix.")
    _require_granularity(call, gran_k)


def _require_granularity(call: str, gran_k: int) -> None:
    if gran_k < 1:
        raise AssertionError(f"{call}: gran_k is {gran_k}. Pass a positive size, such as 128.")


def _require_whole_words(call: str, scales: torch.Tensor) -> None:
    if scales.dim() == 0 or scales.shape[-1] % SCALES_PER_WORD:
        raise AssertionError(
            f"{call}: the scales have shape {list(scales.shape)}, but a word holds four. Pad them to a multiple of 4."
        )


def _require_packed_fp4(call: str, name: str, packed: torch.Tensor) -> None:
    import torch

    if packed.dim() != 2 or packed.dtype not in (torch.int8, torch.uint8):
        raise AssertionError(f"{call}: {name} is {packed.dtype} {list(packed.shape)}. Pass an int8 matrix of FP4 data.")
