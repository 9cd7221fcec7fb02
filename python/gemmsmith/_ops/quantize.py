"""Block-scaled FP8 and FP4: by native code for the usual blocks, or else in PyTorch, which is imported on first use."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gemmsmith._ffi.arguments import check_integers, check_number, check_torch_tensor, split_pair, to_flag
from gemmsmith._ops import formats
from gemmsmith._ops.pack_weight import checked_mxfp4, unpack_weight
from gemmsmith._ops.quantize_kernels import can_dequantize, can_quantize, dequantize_fp4, empty_pair, quantize_into
from gemmsmith._torch.decorator import operator

if TYPE_CHECKING:
    import torch

    _TwoPairs = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]

TOKEN_BLOCK = (1, 128)
WEIGHT_BLOCK = (128, 128)
MX_BLOCK = (1, 32)
_MIN_SCALE = 2.0**-126  # as in kernels/common/quantizing.h
# PyTorch's steps need up to 20 bytes for each element, so a large tensor is worked on in parts.
_PARTS = 32
_MIN_PART_ELEMENTS = 2**20


def quantizes_weight(arguments: dict[str, Any]) -> bool:
    """A quantised weight is a constant to autograd. An activation is not: a residual would hide its lost gradient."""
    import torch

    x = arguments["x"]
    is_parameter = isinstance(x, torch.nn.Parameter) or isinstance(x._base, torch.nn.Parameter)
    return is_parameter or tuple(arguments.get("block", ())) == WEIGHT_BLOCK


def _empty_result(
    x: torch.Tensor, block: Sequence[int], fp4: bool, packed_scales: bool, aligned: bool, **flags: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    _check_request("quantize", x, block, packed_scales=packed_scales, **flags)
    return empty_pair(x, x.shape, block, aligned=aligned, packed_scales=packed_scales, fp4=fp4)


@operator(fake=_empty_result, is_constant=quantizes_weight)
def quantize(
    x: torch.Tensor,
    block: Sequence[int] = (1, 128),
    *,
    ue8m0: bool = False,
    fp4: bool = False,
    packed_scales: bool = False,
    aligned: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises the last two dimensions of `x` to FP8 or FP4, with one scale for each block.

    A block's scale is `max(max|x| / 448, 2^-126)`, and its data is `x * (1 / scale)` in FP32, rounded to nearest even.
    A NaN or an infinity spoils its own block and no other. The results are not differentiable.

    MXFP8 is `quantize(x, (1, 32), ue8m0=True)`, and MXFP4 adds `fp4=True`.

    Args:
        x: A floating-point tensor, [..., rows, columns], on any device.
        block: The rows and columns that share a scale: (1, 128) for activations and (128, 128) for weights. The last
            block in either direction may be partial.
        ue8m0: Rounds each scale up to a power of two.
        fp4: Gives E2M1 data, as int8 [..., rows, columns / 2] with the even column in the low half of each byte.
            6 then stands in place of 448, and there is no -0.
        packed_scales: Gives the exponents of four scales in each int32, the first in the lowest byte. It needs `ue8m0`
            and blocks of one row.
        aligned: Lays the results out as the GEMMs read them fastest, instead of contiguously: the data's rows
            start at multiples of 128 bytes, and the scales of one-row blocks lie column by column.

    Returns:
        `(data, scales)`: by default float8_e4m3fn in `x`'s shape, and float32 [..., row blocks, column blocks]. Both
        are contiguous, but packed scales are laid out as by `get_mn_major_tma_aligned_packed_ue8m0_tensor`.
    """
    call = "quantize"
    _check_request(call, x, block, ue8m0=ue8m0, fp4=fp4, packed_scales=packed_scales, aligned=aligned)
    if fp4 and x.shape[-1] % 2:
        raise RuntimeError(f"{call}: x has shape {list(x.shape)}, but a byte of FP4 holds two columns. Pad it by one.")
    if can_quantize(x, block, fp4):
        pair = empty_pair(x, x.shape, block, aligned=aligned, packed_scales=packed_scales, fp4=fp4)
        quantize_into(call, x, pair, block, ue8m0)
        return pair

    data, scales = quantize_in_pytorch(x, block, ue8m0, fp4)
    if packed_scales:
        scales = formats.pack_exponents(scales)
    if not aligned and not packed_scales:
        return data, scales
    pair = empty_pair(x, x.shape, block, aligned=aligned, packed_scales=packed_scales, fp4=fp4)
    return pair[0].copy_(data), pair[1].copy_(scales)


def quantize_with_transpose(
    x: torch.Tensor, block: Sequence[int] = (1, 128), *, ue8m0: bool = False, aligned: bool = False
) -> tuple[tuple[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
    """`quantize(x, block)` and `quantize(x.mT, block)`, from one reading of `x`.

    Training needs both, since a tensor is summed along its rows in one GEMM and along its columns in another.
    """
    data, scales, transposed_data, transposed_scales = _quantize_with_transpose(x, block, ue8m0=ue8m0, aligned=aligned)
    return (data, scales), (transposed_data, transposed_scales)


def _empty_pairs(x: torch.Tensor, block: Sequence[int], aligned: bool, **_: object) -> _TwoPairs:
    *leading, rows, columns = x.shape
    plain = empty_pair(x, x.shape, block, aligned=aligned)
    return (*plain, *empty_pair(x, (*leading, columns, rows), block, aligned=aligned))


@operator(fake=_empty_pairs, is_constant=quantizes_weight)
def _quantize_with_transpose(
    x: torch.Tensor, block: Sequence[int] = (1, 128), *, ue8m0: bool = False, aligned: bool = False
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    call = "quantize_with_transpose"
    _check_request(call, x, block, ue8m0=ue8m0, aligned=aligned)
    if not can_quantize(x, block):
        return (*quantize(x, block, ue8m0=ue8m0, aligned=aligned), *quantize(x.mT, block, ue8m0=ue8m0, aligned=aligned))
    results = _empty_pairs(x, block, aligned)
    quantize_into(call, x, results, block, ue8m0)
    return results


def _empty_activations(
    x: torch.Tensor, block: Sequence[int], packed_scales: bool, aligned: bool, **_: object
) -> tuple[torch.Tensor, torch.Tensor]:
    return empty_pair(x, (*x.shape[:-1], x.shape[-1] // 2), block, aligned=aligned, packed_scales=packed_scales)


@operator(fake=_empty_activations, is_constant=quantizes_weight)
def swiglu_quantize(
    x: torch.Tensor,
    block: Sequence[int] = (1, 128),
    *,
    activation_clamp: float | None = None,
    ue8m0: bool = False,
    packed_scales: bool = False,
    aligned: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`quantize(silu(gate) * up, block)` in one pass, with the activation in FP32.

    Args:
        x: BF16, FP16 or FP32, [..., rows, 2 I]: the gate's I columns, and then those of up.
        block: (1, 128) or (1, 32).
        activation_clamp: Caps the gate from above, and up from both sides.
        ue8m0: As for `quantize`, like `packed_scales` and `aligned`.

    Returns:
        `(data, scales)` for [..., rows, I].
    """
    call = "swiglu_quantize"
    _check_request(call, x, block, ue8m0=ue8m0, packed_scales=packed_scales, aligned=aligned)
    if activation_clamp is not None:
        check_number(call, "activation_clamp", activation_clamp)
        activation_clamp = float(activation_clamp)
    pair = _empty_activations(x, block, packed_scales, aligned)
    quantize_into(call, x, pair, block, ue8m0, swiglu=True, activation_clamp=activation_clamp)
    return pair


def _quantize_at_once(
    x: torch.Tensor, block: Sequence[int], ue8m0: bool, fp4: bool, least_magnitude: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    import torch

    largest = formats.E2M1_MAX if fp4 else formats.E4M3_MAX
    values, scales = normalize(split_blocks(x.detach().float(), block), (-3, -1), largest, ue8m0, least_magnitude)
    scales = scales.squeeze((-3, -1)).contiguous()
    if fp4:
        return formats.pack_codes(join_blocks(formats.encode_e2m1(values), x.shape)), scales
    return join_blocks(values.to(torch.float8_e4m3fn), x.shape), scales


@operator(fake=_quantize_at_once, is_constant=quantizes_weight)
def quantize_in_pytorch(
    x: torch.Tensor, block: Sequence[int], ue8m0: bool, fp4: bool = False, least_magnitude: float | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rule of `quantize` for any block, dtype and device. `least_magnitude` is as for `normalize`."""
    if x.numel() <= _MIN_PART_ELEMENTS:
        return _quantize_at_once(x, block, ue8m0, fp4, least_magnitude)
    data, scales = empty_pair(x, x.shape, block, aligned=False, fp4=fp4)
    for part, blocks in _parts(x.shape, block):
        data[part], scales[blocks] = _quantize_at_once(x[part], block, ue8m0, fp4, least_magnitude)
    return data, scales


def _empty_values(pair: Sequence[torch.Tensor], block: Sequence[int] | None) -> torch.Tensor:
    return _dequantize_at_once(*_checked_pair(pair, block))


@operator(fake=_empty_values, learns="pair", is_composite=True)
def dequantize(pair: Sequence[torch.Tensor], block: Sequence[int] | None = None) -> torch.Tensor:
    """The values that a quantised pair stands for: each element times its block's scale.

    Args:
        pair: `(data, scales)`, as `quantize` returns them. Either may be of any floating-point type. Data in int8,
            uint8 or float4_e2m1fn_x2 is FP4, paired along its last dimension. Scales in int32 are packed UE8M0, and
            those in uint8 are plain UE8M0 bytes.
        block: The block that the pair was quantised with, which is (1, 32) for MXFP8 and MXFP4. The default is
            (1, 128), unless the scales are a byte for each 32 columns, or FP8 has floating-point scales per channel
            ([..., N, 1] or [..., N]) or per tensor. There is none for packed scales of 33 to 128 columns, whose one
            word fits either block.

    Returns:
        A contiguous float32 tensor in the data's shape, with twice the columns for FP4.
    """
    import torch

    data, scales, block = _checked_pair(pair, block)
    if can_dequantize(data, scales, block):
        return dequantize_fp4(data, scales, block)
    shape = _shape_of_values(data)
    if math.prod(shape) <= _MIN_PART_ELEMENTS:
        return _dequantize_at_once(data, scales, block)
    values = data.new_empty(shape, dtype=torch.float32)
    for part, blocks in _parts(shape, block):
        values[part] = _dequantize_at_once(data[part], scales[blocks], block)
    return values


def _checked_pair(
    pair: Sequence[torch.Tensor], block: Sequence[int] | None
) -> tuple[torch.Tensor, torch.Tensor, Sequence[int]]:
    import torch

    call = "dequantize"
    data, scales = formats.with_flat_blocks(split_pair(call, "pair", pair))
    if isinstance(data, torch.Tensor) and formats.is_prepacked(data):
        data, scales = unpack_weight(checked_mxfp4(call, pair))
        block = MX_BLOCK if block is None else block
    _check_matrices(call, "the data", data, (torch.int8, torch.uint8, torch.float4_e2m1fn_x2))
    check_torch_tensor(call, "the scale tensor", scales)
    is_fp4 = formats.holds_fp4(data)
    if not is_fp4 and scales.is_floating_point():
        scales = formats.with_full_rank(data, scales)
        if block is None and scales.shape[-2:] in ((1, 1), (data.shape[-2], 1)):
            block = max(data.shape[-2], 1) if scales.shape[-2] == 1 else 1, max(data.shape[-1], 1)
    _check_matrices(call, "the scale tensor", scales, (torch.int32, torch.uint8))
    is_packed = scales.dtype == torch.int32
    shape = _shape_of_values(data)
    if block is None:
        are_bytes = scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
        block = MX_BLOCK if are_bytes and scales.shape[-1] == _block_counts(shape, MX_BLOCK)[1] else TOKEN_BLOCK
        if is_packed and MX_BLOCK[1] < shape[-1] <= TOKEN_BLOCK[1]:
            raise RuntimeError(
                f"{call}: the scales are packed, and one word for {shape[-1]} columns fits blocks of {MX_BLOCK} and "
                f"of {TOKEN_BLOCK}. Pass the block that the pair was quantised with."
            )
    _check_block(call, block)
    row_blocks, column_blocks = _block_counts(shape, block)
    needed = [*shape[:-2], row_blocks, -(-column_blocks // formats.SCALES_PER_WORD) if is_packed else column_blocks]
    if list(scales.shape) != needed:
        raise RuntimeError(
            f"{call}: the {'packed ' if is_packed else ''}scales have shape {list(scales.shape)}, but the data is "
            f"{'FP4 ' if is_fp4 else ''}{shape} in {block[0]}x{block[1]} blocks, which needs {needed}. "
            "Pass the block that it was quantised with."
        )
    if scales.device != data.device:
        raise RuntimeError(f"{call}: the scales are on {scales.device}, but the data is on {data.device}. Move one.")
    return data, scales, block


def _shape_of_values(data: torch.Tensor) -> list[int]:
    return [*data.shape[:-1], data.shape[-1] * (2 if formats.holds_fp4(data) else 1)]


def _dequantize_at_once(data: torch.Tensor, scales: torch.Tensor, block: Sequence[int]) -> torch.Tensor:
    values = formats.decode_e2m1(formats.unpack_codes(data)) if formats.holds_fp4(data) else data.float()
    column_blocks = _block_counts(values.shape, block)[1]
    factors = scales.float() if scales.is_floating_point() else formats.decode_ue8m0(scales)[..., :column_blocks]
    return join_blocks(split_blocks(values, block) * factors[..., :, None, :, None], values.shape)


def _parts(
    shape: Sequence[int], block: Sequence[int], limit: int = 0
) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Cuts a tensor into whole rows of blocks, of about `limit` elements. Yields each part's index, and its scales'."""
    limit = limit or max(math.prod(shape) // _PARTS, _MIN_PART_ELEMENTS)
    height = block[0] if len(shape) == 2 else 1
    step = limit // (height * math.prod(shape[1:]))
    if step == 0 and len(shape) > 2:
        for first in range(shape[0]):
            outer = slice(first, first + 1)
            yield from (((outer, *part), (outer, *blocks)) for part, blocks in _parts(shape[1:], block, limit))
        return
    step = max(step, 1)
    for first in range(0, -(-shape[0] // height), step):
        yield (slice(first * height, (first + step) * height),), (slice(first, first + step),)


def normalize(
    x: torch.Tensor, dims: Sequence[int], largest: float, ue8m0: bool, least_magnitude: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """FP32 `x` brought within `largest`, and its scales, each of which is shared along `dims`.

    A smaller block gets the scale of one that reaches `least_magnitude`. By default, scales go down to 2^-126.
    """
    magnitudes = x.abs().amax(dim=tuple(dims), keepdim=True).clamp_min(least_magnitude or largest * _MIN_SCALE)
    # On a GPU, PyTorch divides by a plain number through its reciprocal, which would round unlike the CPU.
    scales = magnitudes / magnitudes.new_full((), largest)
    if ue8m0:
        scales = round_up_to_power_of_two(scales)
    return x * scales.reciprocal(), scales


def round_up_to_power_of_two(scales: torch.Tensor) -> torch.Tensor:
    """Works on the bits, since `log2` is not exact. A scale that is not finite stays so."""
    import torch

    mantissa = (1 << formats.MANTISSA_BITS) - 1
    rounded = (scales.view(torch.int32) + mantissa) & ~mantissa
    return torch.where(scales.isfinite(), rounded.view(torch.float32), scales)


def with_aligned_columns(scales: torch.Tensor) -> torch.Tensor:
    """A copy of 32-bit scales that is stored column by column, each starting at a multiple of 16 bytes."""
    *leading, rows, columns = scales.shape
    return scales.new_zeros(*leading, columns, rows + -rows % 4).mT[..., :rows, :].copy_(scales)


def _check_request(call: str, x: torch.Tensor, block: Sequence[int], **flags: bool) -> None:
    _check_matrices(call, "x", x)
    _check_block(call, block)
    for name, value in flags.items():
        if value is not False and value is not True:
            to_flag(call, name, value)
    if flags.get("packed_scales") and not flags["ue8m0"]:
        raise RuntimeError(f"{call}: packed_scales is on, but only powers of two can be packed. Pass ue8m0=True.")
    if flags.get("packed_scales") and block[0] != 1:
        raise RuntimeError(
            f"{call}: block is {tuple(block)}, but packed scales are for blocks of one row. Use (1, {block[1]})."
        )


def _check_matrices(call: str, name: str, tensor: torch.Tensor, packed_dtypes: Sequence[torch.dtype] = ()) -> None:
    import torch

    check_torch_tensor(call, name, tensor)
    # PyTorch calls its own FP4 type floating-point, but cannot convert it.
    is_convertible = tensor.is_floating_point() and tensor.dtype != torch.float4_e2m1fn_x2
    if not is_convertible and tensor.dtype not in packed_dtypes:
        view = f", or view packed values as {packed_dtypes[0]}" if packed_dtypes else ""
        raise RuntimeError(f"{call}: {name} has dtype {tensor.dtype}. Convert it to a floating-point type{view}.")
    if tensor.dim() < 2:
        raise RuntimeError(
            f"{call}: {name} has shape {list(tensor.shape)}, but blocks span two dimensions. Use .reshape(1, -1)."
        )


def _check_block(call: str, block: Sequence[int]) -> None:
    check_integers(call, "block", block, 2)
    if min(block) < 1:
        raise RuntimeError(f"{call}: block is {tuple(block)}. Use positive sizes, such as (1, 128) or (128, 128).")


def _block_counts(shape: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    return -(-shape[-2] // block[0]), -(-shape[-1] // block[1])


def split_blocks(x: torch.Tensor, block: Sequence[int]) -> torch.Tensor:
    """`x` padded with zeros, as [..., row blocks, rows of a block, column blocks, columns of a block]."""
    import torch

    *leading, rows, columns = x.shape
    row_blocks, column_blocks = _block_counts(x.shape, block)
    # A block larger than the tensor needs no padding.
    height = min(block[0], max(rows, 1))
    width = min(block[1], max(columns, 1))
    padding = (0, column_blocks * width - columns, 0, row_blocks * height - rows)
    if any(padding) and x.numel() > 0:  # PyTorch 2.8 cannot pad an empty tensor
        x = torch.nn.functional.pad(x, padding)
    return x.reshape(*leading, row_blocks, height, column_blocks, width)


def join_blocks(blocks: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The inverse of `split_blocks`, contiguous."""
    return blocks.flatten(-4, -3).flatten(-2, -1)[..., : shape[-2], : shape[-1]].contiguous()
