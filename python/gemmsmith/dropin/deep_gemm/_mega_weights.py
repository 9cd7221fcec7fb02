"""The order in which Mega MoE stores the rows of its weights, routed and shared."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deep_gemm._mega_buffer import INTERLEAVED_ROWS, check_activation
from gemmsmith._ffi.arguments import check_torch_tensor, split_pair, to_flag
from gemmsmith.utils import ceil_div, get_mn_major_tma_aligned_tensor

Weights = Tensor | Sequence[Tensor]

_SCALE_BLOCK = 128
_SHUFFLED_ROWS = 128
_SHUFFLE_RUN = 32


def transform_weights_for_mega_moe(
    l1_weights: Weights, l2_weights: Weights, activation: str = "swiglu"
) -> tuple[Weights, Weights]:
    """BF16 weights, or pairs of MXFP4 or MXFP8 data and scales, as `bf16_mega_moe` and `fp8_fp4_mega_moe` take them.

    In L1, 8 gate rows alternate with 8 up rows, except for "relu2", which has no up. Then, in each 128 rows of either
    layer's scales, row 32q + r moves to 4r + q. Shapes, dtypes and strides stay as they are. L2's data is not copied.
    """
    call = "transform_weights_for_mega_moe"
    check_activation(call, activation)
    in_order = _unchanged if activation == "relu2" else _interleaved
    if isinstance(l1_weights, Tensor):
        _check_matrices(call, "l2_weights", l2_weights)
        return in_order(call, "l1_weights", l1_weights), l2_weights
    l1_data, l1_scales = split_pair(call, "l1_weights", l1_weights)
    l2_data, l2_scales = split_pair(call, "l2_weights", l2_weights)
    for name, data, scales in [("l1_weights", l1_data, l1_scales), ("l2_weights", l2_data, l2_scales)]:
        _check_matrices(call, f"{name}[0]", data, _SHUFFLED_ROWS)
        _check_matrices(call, f"{name}[1]", scales)
        if scales.shape[:-1] != data.shape[:-1]:
            raise RuntimeError(
                f"{call}: {name} has data of shape {list(data.shape)} and scales of shape {list(scales.shape)}, but "
                "each row needs its own scales. For 128x128 blocks use transform_weights_for_mega_moe_sm90."
            )
    l1 = in_order(call, "l1_weights[0]", l1_data), _shuffled(in_order(call, "l1_weights[1]", l1_scales))
    return l1, (l2_data, _shuffled(l2_scales))


def transform_weights_for_mega_moe_sm90(l1_weights: Weights, l2_weights: Weights) -> tuple[Weights, Weights]:
    """Pairs of FP8 data and 128x128 scales, as `fp8_mega_moe` takes them. Only the rows of L1's data move."""
    call = "transform_weights_for_mega_moe_sm90"
    data, scales = split_pair(call, "l1_weights", l1_weights)
    split_pair(call, "l2_weights", l2_weights)
    return (_interleaved(call, "l1_weights[0]", data), scales), l2_weights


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


def unshuffled(scales: Tensor) -> Tensor:
    """An MN-major copy of MX scales, [experts, rows, columns], with row 4r + q of each 128 back at 32q + r."""
    runs = torch.unflatten(scales.mT, 2, (-1, _SHUFFLE_RUN, _SHUFFLED_ROWS // _SHUFFLE_RUN))
    return runs.transpose(3, 4).flatten(2).mT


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
