"""Casts to FP8 and FP4, and their scales, in plain PyTorch on any device. PyTorch is imported on first use.

The casts give DeepGEMM's bits: they follow the rule of `gemmsmith.quantize`, but take a block's largest magnitude to be
at least 1e-4. Bad input raises AssertionError, as it does in DeepGEMM.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from gemmsmith._ops.formats import (
    E2M1_MAX,
    E4M3_MAX,
    EXPONENT_MASK,
    SCALES_PER_WORD,
    encode_e2m1,
    pack_bytes,
    pack_codes,
    pack_exponents,
    pad_to_words,
    unpack_bytes,
    unpack_codes,
    unpack_exponents,
)
from gemmsmith._ops.quantize import (
    dequantize,
    join_blocks,
    normalize,
    quantize_in_pytorch,
    round_up_to_power_of_two,
    split_blocks,
    with_aligned_columns,
)

if TYPE_CHECKING:
    import torch

__all__ = [
    "align",
    "cast_back_from_fp4",
    "cast_back_from_fp8",
    "cast_to_ue4m3",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue4m3_to_int",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "per_token_cast_to_nvfp4",
    "transform_ue4m3_sf_into_required_layout",
    "transpose_packed_fp4",
    "unpack_ue4m3_from_int",
    "unpack_ue8m0_from_int",
]

_Count = TypeVar("_Count", int, "torch.Tensor")

_LEAST_MAGNITUDE = 1e-4


def ceil_div(x: _Count, y: int) -> _Count:
    """`x / y` rounded up, for an integer or a tensor of them."""
    return (x + y - 1) // y


def align(x: _Count, y: int) -> _Count:
    """`x` rounded up to a multiple of `y`, for an integer or a tensor of them."""
    return ceil_div(x, y) * y


def per_token_cast_to_fp8(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises `x` [m, n] in blocks of 1 x `gran_k`.

    With `use_packed_ue8m0`, the scales are padded with 1.0 to whole words and packed as by `pack_ue8m0_to_int`.
    """
    call = "per_token_cast_to_fp8"
    _require_castable(call, x, gran_k)
    data, scales = quantize_in_pytorch(x, (1, gran_k), bool(use_ue8m0), least_magnitude=_LEAST_MAGNITUDE)
    if not use_packed_ue8m0:
        return data, scales
    return data, pack_exponents(scales) if use_ue8m0 else pack_ue8m0_to_int(pad_to_words(scales))


def per_channel_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises `x` [m, n] in blocks of `gran_k` x 1. `m` is a multiple of `gran_k`."""
    call = "per_channel_cast_to_fp8"
    _require_castable(call, x, gran_k)
    if x.shape[0] % gran_k:
        raise AssertionError(f"{call}: x has shape {list(x.shape)}. Pad its rows to a multiple of gran_k, {gran_k}.")
    return quantize_in_pytorch(x, (gran_k, 1), bool(use_ue8m0), least_magnitude=_LEAST_MAGNITUDE)


def per_block_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises `x` [m, n] in blocks of `gran_k` x `gran_k`."""
    _require_castable("per_block_cast_to_fp8", x, gran_k)
    return quantize_in_pytorch(x, (gran_k, gran_k), bool(use_ue8m0), least_magnitude=_LEAST_MAGNITUDE)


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
    values, scales = normalize(x.detach().float().unsqueeze(-1), shared, E4M3_MAX, use_ue8m0, _LEAST_MAGNITUDE)
    return values.squeeze(-1).to(torch.float8_e4m3fn).contiguous(), scales.squeeze().contiguous()


def per_token_cast_to_fp4(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises `x` [m, n] to E2M1 in blocks of 1 x `gran_k`. Ties go to the even code, and there is no -0.

    Returns:
        `(data, scales)`. The data is int8 [m, n / 2], with the even column in the low half of each byte. With
        `use_packed_ue8m0`, the scales are padded with 1.0 to whole words and packed as by `pack_ue8m0_to_int`.
    """
    call = "per_token_cast_to_fp4"
    _require_castable(call, x, gran_k)
    _require_column_pairs(call, x)
    if use_packed_ue8m0 and not use_ue8m0:
        raise AssertionError(f"{call}: use_packed_ue8m0 is on, but only powers of two can be packed. Pass use_ue8m0.")
    data, scales = quantize_in_pytorch(x, (1, gran_k), bool(use_ue8m0), fp4=True, least_magnitude=_LEAST_MAGNITUDE)
    return data, pack_exponents(scales) if use_packed_ue8m0 else scales


def per_token_cast_to_nvfp4(
    x: torch.Tensor, gran_k: int = 16, use_packed_ue4m3: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises `x` [m, n] to E2M1 in blocks of 1 x `gran_k`, whose scale is `cast_to_ue4m3(max|x| / 6)`.

    E4M3 has a narrow range, so scale the whole tensor first: a block within 6 * 2^-10 becomes zeros, and values beyond
    6 * 448 are clipped.

    Returns:
        `(data, scales)`. The data is as for `per_token_cast_to_fp4`. The scales are FP32, or with `use_packed_ue4m3`
        padded with 1.0 to whole words and packed as by `pack_ue4m3_to_int`.
    """
    call = "per_token_cast_to_nvfp4"
    _require_castable(call, x, gran_k)
    _require_column_pairs(call, x)
    blocks = split_blocks(x.detach().float(), (1, gran_k))
    magnitudes = blocks.abs().amax(dim=-1, keepdim=True)
    scales = cast_to_ue4m3(magnitudes / magnitudes.new_full((), E2M1_MAX))  # a true division on a GPU too
    codes = encode_e2m1(blocks * scales.reciprocal().masked_fill(scales == 0, 0))
    scales = scales.squeeze((-3, -1)).contiguous()
    data = pack_codes(join_blocks(codes, x.shape))
    return data, _pack_e4m3(pad_to_words(scales)) if use_packed_ue4m3 else scales


def cast_back_from_fp8(
    x_fp8: torch.Tensor, sf: torch.Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> torch.Tensor:
    """The FP32 [m, n] values that a result of `per_token_cast_to_fp8` stands for."""
    import torch

    call = "cast_back_from_fp8"
    if x_fp8.dim() != 2 or x_fp8.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        raise AssertionError(f"{call}: x_fp8 is {x_fp8.dtype} {list(x_fp8.shape)}. Pass a matrix of FP8 data.")
    return _cast_back(call, x_fp8, x_fp8.shape[1], sf, gran_k, use_packed_ue8m0)


def cast_back_from_fp4(
    packed: torch.Tensor, sf: torch.Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> torch.Tensor:
    """The FP32 [m, n] values that a result of `per_token_cast_to_fp4` stands for."""
    call = "cast_back_from_fp4"
    _require_packed_fp4(call, "packed", packed)
    return _cast_back(call, packed, 2 * packed.shape[1], sf, gran_k, use_packed_ue8m0)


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

    Checking the values waits for the GPU, so while a graph is captured or compiled a bad one becomes NaN instead.
    """
    import torch

    call = "pack_ue8m0_to_int"
    if x.dtype != torch.float32:
        raise AssertionError(f"{call}: x has dtype {x.dtype}. Pass float32 scales.")
    _require_whole_words(call, x)
    if _can_read(x) and (x.view(torch.int32) & ~EXPONENT_MASK).any():
        raise AssertionError(f"{call}: x holds a value that is no positive power of two. Round with ceil_to_ue8m0.")
    return pack_exponents(x)


def unpack_ue8m0_from_int(packed_sf: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_ue8m0_to_int`: int32 [..., p] becomes FP32 [..., 4p]."""
    _require_words("unpack_ue8m0_from_int", packed_sf)
    return unpack_exponents(packed_sf)


def cast_to_ue4m3(x: torch.Tensor) -> torch.Tensor:
    """The nearest E4M3 values, in FP32. Finite ones saturate at 448, and an infinity becomes NaN."""
    import torch

    values = x.float().clamp(-E4M3_MAX, E4M3_MAX).masked_fill(x.float().isinf(), torch.nan)
    return values.to(torch.float8_e4m3fn).float()


def pack_ue4m3_to_int(x: torch.Tensor) -> torch.Tensor:
    """E4M3 values [..., 4p], in any floating-point type, as int32 [..., p] with the first in the lowest byte.

    Other values are refused as by `pack_ue8m0_to_int`.
    """
    call = "pack_ue4m3_to_int"
    _require_whole_words(call, x)
    _require_e4m3_values(call, "x", x)
    return _pack_e4m3(x.float())


def unpack_ue4m3_from_int(packed_sf: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_ue4m3_to_int`: int32 [..., p] becomes FP32 [..., 4p]."""
    import torch

    _require_words("unpack_ue4m3_from_int", packed_sf)
    return unpack_bytes(packed_sf).view(torch.float8_e4m3fn).float()


def transform_ue4m3_sf_into_required_layout(sf: torch.Tensor, mn: int) -> torch.Tensor:
    """The [mn, S] or [G, mn, S] scales of `per_token_cast_to_nvfp4`, packed as it packs them, and MN-major."""
    call = "transform_ue4m3_sf_into_required_layout"
    if sf.dim() not in (2, 3) or sf.shape[-2] != mn:
        raise AssertionError(f"{call}: sf has shape {list(sf.shape)}, but mn is {mn}. Pass [mn, S] or [G, mn, S].")
    _require_e4m3_values(call, "sf", sf)
    return with_aligned_columns(_pack_e4m3(pad_to_words(sf.float())))


def _cast_back(
    call: str, data: torch.Tensor, columns: int, sf: torch.Tensor, gran_k: int, use_packed_ue8m0: bool
) -> torch.Tensor:
    _require_granularity(call, gran_k)
    scales = unpack_ue8m0_from_int(sf) if use_packed_ue8m0 else sf
    rows, blocks = data.shape[0], ceil_div(columns, gran_k)
    if not scales.is_floating_point() or scales.dim() != 2 or scales.shape[0] != rows or scales.shape[1] < blocks:
        raise AssertionError(
            f"{call}: sf is {sf.dtype} {list(sf.shape)}, but the data needs {[rows, blocks]} scales. "
            "Pass the gran_k and use_packed_ue8m0 of the cast."
        )
    spare = scales[:, blocks:]  # either a word's padding, or a sign of smaller blocks
    if spare.numel() > 0 and _can_read(sf) and not ((spare == 1) | (spare == 0)).all():
        raise AssertionError(
            f"{call}: sf holds more than the {blocks} scales that a row of {columns} has with gran_k={gran_k}. "
            "Pass the gran_k of the cast."
        )
    return dequantize((data, scales[:, :blocks]), (1, gran_k))


def _pack_e4m3(scales: torch.Tensor) -> torch.Tensor:
    """An FP32 scale that E4M3 does not hold becomes NaN."""
    import torch

    exact = scales.masked_fill(cast_to_ue4m3(scales) != scales, torch.nan)
    return pack_bytes(exact.to(torch.float8_e4m3fn).view(torch.uint8))


def _can_read(x: torch.Tensor) -> bool:
    import torch

    return not (torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def _require_e4m3_values(call: str, name: str, scales: torch.Tensor) -> None:
    if not scales.is_floating_point():
        raise AssertionError(f"{call}: {name} has dtype {scales.dtype}. Pass floating-point scales.")
    if _can_read(scales) and ((cast_to_ue4m3(scales) != scales.float()) & scales.float().isfinite()).any():
        raise AssertionError(f"{call}: {name} holds a value that E4M3 does not. Round with cast_to_ue4m3.")


def _require_words(call: str, packed_sf: torch.Tensor) -> None:
    import torch

    if packed_sf.dtype != torch.int32 or packed_sf.dim() == 0:
        raise AssertionError(f"{call}: packed_sf is {packed_sf.dtype} {list(packed_sf.shape)}. Pass int32 [..., p].")


def _require_column_pairs(call: str, x: torch.Tensor) -> None:
    if x.shape[1] % 2:
        raise AssertionError(f"{call}: x has shape {list(x.shape)}, but a byte holds two columns. Pad it by one.")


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
