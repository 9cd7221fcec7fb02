"""The order in which Mega MoE stores the rows of its weights, routed and shared."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deep_gemm._mega_buffer import INTERLEAVED_ROWS, check_activation
from gemmsmith._ffi.arguments import check_torch_tensor, split_pair, to_flag
from gemmsmith._ops.formats import columns_of, decode_ue8m0, holds_fp4, is_prepacked, with_full_rank
from gemmsmith._ops.pack_weight import pack_weight, unpack_weight
from gemmsmith._ops.quantize import MX_BLOCK, WEIGHT_BLOCK
from gemmsmith._ops.weight_formats import packing_pays, weight_block
from gemmsmith.utils import ceil_div, get_mn_major_tma_aligned_packed_ue8m0_tensor, get_mn_major_tma_aligned_tensor

Weights = Tensor | Sequence[Tensor]

_SCALE_BLOCK = 128
_SHUFFLED_ROWS = 128
_SHUFFLE_RUN = 32
_UE8M0_TYPES = (torch.int32, torch.uint8, torch.float8_e8m0fnu)


def transform_weights_for_mega_moe(
    l1_weights: Weights, l2_weights: Weights, activation: str = "swiglu"
) -> tuple[Weights, Weights]:
    """BF16 weights, or pairs in any format but 128x128 blocks, as `bf16_mega_moe` and `fp8_fp4_mega_moe` take them.

    In L1, 8 gate rows alternate with 8 up rows, except for "relu2", which has no up. Then, in each 128 rows of either
    layer's scales, row 32q + r moves to 4r + q. L2's data is not copied. Scales of 32 bits for each row keep their
    shape and strides. Others are first repeated for each row, and bytes are packed.

    MXFP4 on Hopper, and any result of `pack_weight`, instead comes back packed, with only L1's rows moved.
    """
    call = "transform_weights_for_mega_moe"
    check_activation(call, activation)
    in_order = _unchanged if activation == "relu2" else _interleaved
    if isinstance(l1_weights, Tensor):
        _check_matrices(call, "l2_weights", l2_weights)
        return in_order(call, "l1_weights", l1_weights), l2_weights
    return _transformed(call, "l1_weights", l1_weights, in_order), _transformed(
        call, "l2_weights", l2_weights, _unchanged
    )


def _transformed(call: str, name: str, weights: Weights, in_order: Callable[[str, str, Tensor], Tensor]) -> Weights:
    data, scales = split_pair(call, name, weights)
    _check_matrices(call, f"{name}[0]", data, _SHUFFLED_ROWS)
    if is_prepacked(data) or _gains_by_packing(data, scales):
        return pack_weight([in_order(call, name, part) for part in unpack_weight((data, scales))])
    data, scales = _with_row_scales(call, name, weights)
    if scales.shape[:-1] != data.shape[:-1]:
        raise RuntimeError(
            f"{call}: {name} has data of shape {list(data.shape)} and scales of shape {list(scales.shape)}, but each "
            "row needs its own scales. For 128x128 blocks use transform_weights_for_mega_moe_sm90."
        )
    return in_order(call, f"{name}[0]", data), _shuffled(in_order(call, f"{name}[1]", scales))


def _gains_by_packing(data: Tensor, scales: Any) -> bool:
    """Only sound MXFP4 does. With a K of 128, a word of scales might be for blocks of 128."""
    if not holds_fp4(data) or not isinstance(scales, Tensor) or scales.dtype not in _UE8M0_TYPES:
        return False
    is_mxfp4 = scales.shape[:-1] == data.shape[:-1] and weight_block(data, scales) == MX_BLOCK
    k = columns_of(data)
    return is_mxfp4 and k > _SCALE_BLOCK and k % _SCALE_BLOCK == 0 and packing_pays(data.device)


def transform_weights_for_mega_moe_sm90(l1_weights: Weights, l2_weights: Weights) -> tuple[Weights, Weights]:
    """Pairs of FP8 data and scales, as `fp8_mega_moe` takes them.

    Of 128x128 blocks only the rows of L1's data move. Other formats get FP32 scales for each row, which move with it.
    """
    call = "transform_weights_for_mega_moe_sm90"
    data, scales = _with_row_scales(call, "l1_weights", l1_weights, packs=False)
    if scales.dtype == torch.float32 and scales.shape[:-1] == data.shape[:-1]:
        scales = _interleaved(call, "l1_weights[1]", scales)
    l2 = _with_row_scales(call, "l2_weights", l2_weights, packs=False)
    return (_interleaved(call, "l1_weights[0]", data), scales), l2


def transform_fp8_block_sf_for_sm90_mega_moe(w: Tensor, sf: Tensor, is_l1: bool) -> Tensor:
    """The 128x128 scales of `w`, as `fp8_fp4_mega_moe` takes them: MN-major, with L1's gate and up rows alternating."""
    call = "transform_fp8_block_sf_for_sm90_mega_moe"
    is_l1 = to_flag(call, "is_l1", is_l1)
    _check_matrices(call, "w", w, 2 * _SCALE_BLOCK if is_l1 else 1)
    _check_matrices(call, "sf", sf)
    shape = [*w.shape[:-2], *(ceil_div(size, _SCALE_BLOCK) for size in w.shape[-2:])]
    if sf.dtype != torch.float32 or list(sf.shape) != shape:
        raise RuntimeError(
            f"{call}: sf is {sf.dtype} {list(sf.shape)}, but w is {list(w.shape)}. Pass torch.float32 {shape}."
        )
    return get_mn_major_tma_aligned_tensor(_swap_rows(sf.contiguous(), 2, shape[-2] // 2, 1) if is_l1 else sf)


def with_gate_blocks_first(scales: Tensor) -> Tensor:
    """Undoes the alternation of L1's block scales, [experts, rows, columns]."""
    return torch.unflatten(scales, 1, (-1, 2)).transpose(1, 2).flatten(1, 2)


# vLLM calls the next three to suit the kernel of its own fork. gemmsmith reads the MX formats as they are.


def relayout_fp4_weights_for_sm90_mega_moe(w: Tensor) -> Tensor:
    """`w` itself."""
    return w


def transform_fp4_sf_for_sm90_mega_moe(sf: Tensor, w: Tensor | None = None) -> Tensor:
    """`sf` itself, however far apart the exponents of a row are."""
    return sf


def requantize_fp8_weights_for_sm90_mega_moe(
    weights: Sequence[Tensor], is_sf_transposed_for_utccp: bool = False
) -> tuple[Tensor, Tensor]:
    """The same data and scales, so no weight is rounded."""
    data, scales = split_pair("requantize_fp8_weights_for_sm90_mega_moe", "weights", weights)
    return data, scales


def _with_row_scales(call: str, name: str, weights: Weights, *, packs: bool = True) -> tuple[Tensor, Tensor]:
    """A checkpoint's pair with 32-bit scales: for blocks of 128x128, or else for each row. No value changes.

    UE8M0 bytes for each row become words if it `packs`, and all others floats.
    """
    data, scales = split_pair(call, name, weights)
    _check_matrices(call, f"{name}[0]", data)
    check_torch_tensor(call, f"{name}[1]", scales)
    scales = with_full_rank(data, scales)
    _check_matrices(call, f"{name}[1]", scales)
    if scales.shape[:-1] == data.shape[:-1] and scales.itemsize == 4:
        return data, scales
    block = weight_block(data, scales) if scales.shape[:-2] == data.shape[:-2] else None
    if block is None:
        raise RuntimeError(
            f"{call}: {name} has data of shape {list(data.shape)} and scales of shape {list(scales.shape)}. Pass "
            "MXFP4, or FP8 with scales for blocks of 32x32, 1x32 or 1x128, per channel or per tensor. For 128x128 "
            "blocks use transform_weights_for_mega_moe_sm90."
        )
    if scales.itemsize == 1:
        scales = scales.view(torch.uint8) if packs and block != WEIGHT_BLOCK else decode_ue8m0(scales)
    elif scales.is_floating_point():
        scales = scales.float()
    if block == WEIGHT_BLOCK:
        return data, scales
    of_rows = scales.repeat_interleave(block[0], -2)[..., : data.shape[-2], :]
    if of_rows.dtype == torch.uint8:
        return data, get_mn_major_tma_aligned_packed_ue8m0_tensor(of_rows)
    return data, get_mn_major_tma_aligned_tensor(of_rows) if of_rows.is_floating_point() else of_rows


def _check_matrices(call: str, name: str, tensor: Any, row_multiple: int = 1) -> None:
    check_torch_tensor(call, name, tensor)
    if tensor.dim() not in (2, 3):
        raise RuntimeError(
            f"{call}: {name} has shape {list(tensor.shape)}. Make it [local experts, rows, columns], or [rows, "
            "columns] for a shared expert."
        )
    if tensor.shape[-2] % row_multiple:
        raise RuntimeError(
            f"{call}: {name} has shape {list(tensor.shape)}, but its rows must be a multiple of {row_multiple}. Pad it."
        )


def _unchanged(call: str, name: str, tensor: Tensor) -> Tensor:
    _check_matrices(call, name, tensor)
    return tensor


def _interleaved(call: str, name: str, tensor: Tensor) -> Tensor:
    _check_matrices(call, name, tensor, 2 * INTERLEAVED_ROWS)
    return _swap_rows(tensor, 2, tensor.shape[-2] // (2 * INTERLEAVED_ROWS), INTERLEAVED_ROWS)


def _shuffled(scales: Tensor) -> Tensor:
    return _swap_rows(scales, _SHUFFLED_ROWS // _SHUFFLE_RUN, _SHUFFLE_RUN, 1)


def _swap_rows(tensor: Tensor, outer: int, inner: int, run: int) -> Tensor:
    """A copy with the same strides, in which each `outer` x `inner` runs of rows are transposed."""
    result = tensor.new_empty_strided(tensor.shape, tensor.stride())
    if tensor.numel():
        source = torch.unflatten(tensor.detach(), -2, (-1, outer, inner, run))
        torch.unflatten(result, -2, (-1, inner, outer, run)).copy_(source.transpose(-4, -3))
    return result
