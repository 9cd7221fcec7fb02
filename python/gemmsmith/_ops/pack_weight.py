"""Reorders MXFP4 weights for Hopper's kernels, and back. `kernels/common/prepacked.h` describes the layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gemmsmith._ffi.arguments import check_torch_tensor, split_pair
from gemmsmith._ops import formats
from gemmsmith._torch.decorator import operator

if TYPE_CHECKING:
    import torch

SLAB_ROWS = 16
_MULTIPLE_OF_K = 64
_MX_BLOCK = 32
_MAGNITUDES = 0x77777777
_NAN = 255
_MOST_FOLDED_SHIFT = 11
# A folded row's base multiplies the finished sum. A far one could make that sum overflow where the result does not.
_FOLDED_BASES = 127 - 40, 127 + 16
# Rows below this fold only beside one that is not, as the dead rows of a trained matrix do. Where all weights are so
# small, huge activations give ordinary results.
_SMALL_BASE = 127 - 16
# The most that a warpgroup multiplies at once. They fold together or not at all, so that no bit depends on the tile.
_ROWS_THAT_FOLD_TOGETHER = 128
_SIGN_NIBBLES = (1, 3, 5, 7, 0, 2, 4, 6)  # where the sign of each nibble goes
_PART_BYTES = 1 << 25  # that are reordered at once, which bounds the temporaries


def _empty_packed(pair: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    import torch

    data, _ = checked_mxfp4("pack_weight", pair)
    *leading, rows, _ = data.shape
    k = formats.columns_of(data)
    if not _has_packed_layout(rows, k):
        return _empty_plain(pair)
    scales = data.new_empty((*leading, rows // SLAB_ROWS, _scale_bytes(k)), dtype=torch.uint8)
    return data.new_empty((*leading, rows, k // 8), dtype=torch.int32), scales


def _empty_plain(pair: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    import torch

    data, _ = checked_mxfp4("unpack_weight", pair)
    k = formats.columns_of(data)
    scales = data.new_empty((*data.shape[:-1], (k + _MX_BLOCK - 1) // _MX_BLOCK), dtype=torch.uint8)
    return data.new_empty((*data.shape[:-1], k // 2), dtype=torch.uint8), scales


@operator(fake=_empty_packed)
def pack_weight(pair: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies an MXFP4 weight, once, into the layout that Hopper's kernels read fastest. No value changes.

    The result is a weight like any other, for the nt GEMMs, `linear`, `mlp`, `moe` and `dequantize`. It may be moved,
    copied, and indexed by expert. It is for memory only: save `unpack_weight` of it. Other GPUs unpack it in each call.

    Args:
        pair: `(data, scales)` for [..., N, K] in blocks of (1, 32). The scales are UE8M0 bytes or words, or powers of
            two in float32. The data may also be [..., N, K / 32, 16].

    Returns:
        int32 [..., N, K / 8] and uint8 [..., N / 16, 64 + 64 * ceil(K / 128)]. If N is no multiple of 16, or K none of
        64, it is the plain form that `unpack_weight` gives.
    """
    import torch

    codes, exponents = _plain_bytes("pack_weight", pair)
    k = 2 * codes.shape[-1]
    if not _has_packed_layout(codes.shape[-2], k):
        return _copy(codes), _copy(exponents)
    has_values = _by_slabs(_blocks_with_values, codes, exponents.shape[-1], torch.bool)
    return _by_slabs(_pack_codes, codes, k // 8, torch.int32), _pack_scales(exponents, has_values)


@operator(fake=_empty_plain)
def unpack_weight(pair: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """A plain copy of an MXFP4 weight, as checkpoints hold it. It has the very bytes that `pack_weight` was given.

    Args:
        pair: `(data, scales)`, as `pack_weight` takes or returns them.

    Returns:
        uint8 [..., N, K / 2], and UE8M0 bytes as uint8 [..., N, K / 32].
    """
    codes, exponents = _plain_bytes("unpack_weight", pair)
    return codes if formats.is_prepacked(pair[0]) else _copy(codes), _copy(exponents)


def _has_packed_layout(rows: int, k: int) -> bool:
    return rows > 0 and k > 0 and rows % SLAB_ROWS == 0 and k % _MULTIPLE_OF_K == 0


def _scale_bytes(k: int) -> int:
    return 64 * (1 + (k + 127) // 128)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)


def checked_mxfp4(call: str, pair: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The data and the scales of an MXFP4 weight, packed or plain."""
    import torch

    data, scales = formats.with_flat_blocks(split_pair(call, "pair", pair))
    check_torch_tensor(call, "the data", data)
    check_torch_tensor(call, "the scale tensor", scales)
    if not formats.holds_fp4(data) or data.dim() < 2:
        raise RuntimeError(
            f"{call}: the data is {data.dtype} {list(data.shape)}, but must be FP4: [..., N, K / 2] in int8, uint8 or "
            "float4_e2m1fn_x2. Pass other weights to the GEMMs as they are."
        )
    if scales.device != data.device:
        raise RuntimeError(f"{call}: the scales are on {scales.device}, but the data is on {data.device}. Move one.")
    *leading, rows, _ = data.shape
    k = formats.columns_of(data)
    if formats.is_prepacked(data):
        needed = [*leading, rows // SLAB_ROWS, _scale_bytes(k)]
        if not _has_packed_layout(rows, k) or scales.dtype != torch.uint8 or list(scales.shape) != needed:
            raise RuntimeError(
                f"{call}: the data is int32 {list(data.shape)}, as only pack_weight makes it, but its {scales.dtype} "
                f"scales {list(scales.shape)} do not belong to that. Pass both tensors that it returned, or plain "
                "FP4 as torch.int8 or torch.uint8."
            )
        if data.stride()[-2:] != (data.shape[-1], 1):
            raise RuntimeError(
                f"{call}: the data comes from pack_weight, but has strides {list(data.stride())}, as if it was sliced "
                "along K. Slice the plain weight, and pack that."
            )
        return data, scales
    span = _MX_BLOCK * (formats.SCALES_PER_WORD if scales.dtype == torch.int32 else 1)
    needed = [*leading, rows, (k + span - 1) // span]
    is_known = scales.dtype in (torch.uint8, torch.float8_e8m0fnu, torch.int32, torch.float32)
    if not is_known or list(scales.shape) != needed:
        raise RuntimeError(
            f"{call}: the scales are {scales.dtype} {list(scales.shape)}, but the data is {list(data.shape)}, which "
            f"needs {needed} for blocks of 1x32, in uint8, float8_e8m0fnu, int32 or float32. Pass an MXFP4 weight."
        )
    return data, scales


def _plain_bytes(call: str, pair: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes [..., N, K / 2] and the exponents [..., N, K / 32] as uint8. They may be views of the pair."""
    import torch

    data, scales = checked_mxfp4(call, pair)
    k = formats.columns_of(data)
    blocks = -(-k // _MX_BLOCK)
    if formats.is_prepacked(data):
        records = scales.unflatten(-1, (-1, 8, 2, 4)).transpose(-4, -2).flatten(-5, -3)  # [..., N, record, step]
        exponents = (records[..., 1:, :] + records[..., :1, :1]).flatten(-2)[..., :blocks]
        return _by_slabs(_unpack_codes, data, k // 2, torch.uint8), exponents
    if scales.dtype != torch.float32:
        return data.view(torch.uint8), formats.unpack_bytes(scales)[..., :blocks]
    exponents = formats.encode_ue8m0(scales).masked_fill(scales.isnan(), _NAN)
    if not (is_kept := (formats.decode_ue8m0(exponents) == scales) | scales.isnan()).all():
        raise RuntimeError(
            f"{call}: a scale is {scales[~is_kept][0].item()}, but those of MXFP4 are powers of two from 2^-127 on. "
            "Quantise with ue8m0=True, or pass the pair to the GEMMs as it is."
        )
    return data.view(torch.uint8), exponents


def _by_slabs(
    convert: Callable[[torch.Tensor], torch.Tensor], source: torch.Tensor, columns: int, dtype: torch.dtype
) -> torch.Tensor:
    """A new [..., N, columns], filled with `convert` of a few contiguous slabs [slabs, 16, ...] at a time."""
    slabs = source.reshape(-1, SLAB_ROWS, source.shape[-1])
    result = source.new_empty((len(slabs), SLAB_ROWS, columns), dtype=dtype)
    step = max(1, _PART_BYTES // (SLAB_ROWS * source.shape[-1] * source.itemsize))
    for first in range(0, len(slabs), step):
        part = slabs[first : first + step]
        result[first : first + step] = convert(_copy(part)).reshape(len(part), SLAB_ROWS, -1)
    return result.view(*source.shape[:-1], columns)


def _blocks_with_values(codes: torch.Tensor) -> torch.Tensor:
    import torch

    return torch.unflatten(codes.view(torch.int32) & _MAGNITUDES, -1, (-1, 4)).ne(0).any(-1)


def _move_signs(words: torch.Tensor, sources: Sequence[int], targets: Sequence[int]) -> torch.Tensor:
    moved = words & _MAGNITUDES
    for source, target in zip(sources, targets, strict=True):
        moved |= (words >> (4 * source + 3) & 1) << (4 * target + 3)
    return moved


def _pack_codes(codes: torch.Tensor) -> torch.Tensor:
    import torch

    # Runs of four codes by slab, row / 8, row % 8, K / 64, step, half of the step, and lane.
    runs = codes.view(torch.int16).view(len(codes), 2, 8, -1, 2, 2, 4)
    words = runs.permute(0, 3, 2, 6, 4, 1, 5).contiguous().view(torch.int32)
    return _move_signs(words, range(8), _SIGN_NIBBLES)


def _unpack_codes(words: torch.Tensor) -> torch.Tensor:
    import torch

    runs = _move_signs(words, _SIGN_NIBBLES, range(8)).view(torch.int16).view(len(words), -1, 8, 4, 2, 2, 2)
    return runs.permute(0, 5, 2, 1, 4, 6, 3).contiguous().view(torch.uint8)


def _pack_scales(exponents: torch.Tensor, has_values: torch.Tensor) -> torch.Tensor:
    import torch
    from torch.nn.functional import pad

    # The scale of a block of zeros may be anything but NaN.
    matters = has_values | (exponents == _NAN)
    highest = exponents.masked_fill(~matters, 0).amax(-1)
    bases = exponents.masked_fill(~matters, _NAN).amin(-1)
    is_empty = ~matters.any(-1)
    bases = bases.masked_fill(is_empty, 127)
    is_near = (bases >= _FOLDED_BASES[0]) & (bases <= _FOLDED_BASES[1])
    has_ordinary_row = (~is_empty & (bases >= _SMALL_BASE)).any(-1, keepdim=True)
    folds = is_empty | (highest - bases <= _MOST_FOLDED_SHIFT) & is_near & has_ordinary_row

    rows = folds.shape[-1]
    runs = pad(~folds, (0, -rows % _ROWS_THAT_FOLD_TOGETHER)).unflatten(-1, (-1, _ROWS_THAT_FOLD_TOGETHER))
    flags = runs.any(-1, keepdim=True).expand_as(runs).flatten(-2)[..., :rows]
    if rows % (2 * _ROWS_THAT_FOLD_TOGETHER) == 0:  # a gated GEMM multiplies gate rows together with their up rows
        flags = flags | flags.roll(rows // 2, -1)
    bases = bases.masked_fill(flags, 0)
    header = pad(torch.stack((bases, flags.to(torch.uint8)), -1), (0, 2))
    differences = pad(exponents - bases[..., None], (0, -exponents.shape[-1] % 4))
    blocks = 1 + differences.shape[-1] // 4
    records = torch.cat((header, differences), -1).reshape(*bases.shape[:-1], rows // SLAB_ROWS, 2, 8, blocks, 4)
    return records.transpose(-4, -2).flatten(-4).contiguous()
