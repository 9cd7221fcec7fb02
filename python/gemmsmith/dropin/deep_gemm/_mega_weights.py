"""The order in which Mega MoE stores the rows of its weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deep_gemm._mega_buffer import INTERLEAVED_ROWS, check_activation
from gemmsmith._arguments import split_pair, wrong_type

Weights = Tensor | Sequence[Tensor]

_SHUFFLED_ROWS = 128
_SHUFFLE_RUN = 32


def transform_weights_for_mega_moe(
    l1_weights: Weights, l2_weights: Weights, activation: str = "swiglu"
) -> tuple[Weights, Weights]:
    """BF16 weights, or pairs of FP4 data and scales, as `bf16_mega_moe` and `fp8_fp4_mega_moe` take them.

    In L1, 8 gate rows alternate with 8 up rows. Then, in each 128 rows of either layer's scales, row 32q + r moves to
    4r + q. Shapes, dtypes and strides stay as they are, and L2's data is not copied.
    """
    call = "transform_weights_for_mega_moe"
    check_activation(call, activation)
    if isinstance(l1_weights, Tensor):
        check_matrices(call, "l2_weights", l2_weights)
        return _interleaved(call, "l1_weights", l1_weights), l2_weights
    l1_data, l1_scales = split_pair(call, "l1_weights", l1_weights)
    l2_data, l2_scales = split_pair(call, "l2_weights", l2_weights)
    for name, data, scales in [("l1_weights", l1_data, l1_scales), ("l2_weights", l2_data, l2_scales)]:
        check_matrices(call, f"{name}[0]", data, _SHUFFLED_ROWS)
        check_matrices(call, f"{name}[1]", scales)
        if scales.shape[:2] != data.shape[:2]:
            raise RuntimeError(
                f"{call}: {name} has data of shape {list(data.shape)} and scales of shape {list(scales.shape)}, but "
                "each row needs its own scales. For 128x128 blocks use transform_weights_for_mega_moe_sm90."
            )
    l1 = _interleaved(call, "l1_weights[0]", l1_data), _shuffled(_interleaved(call, "l1_weights[1]", l1_scales))
    return l1, (l2_data, _shuffled(l2_scales))


def transform_weights_for_mega_moe_sm90(l1_weights: Weights, l2_weights: Weights) -> tuple[Weights, Weights]:
    """Pairs of FP8 data and 128x128 scales, as `fp8_mega_moe` takes them. Only the rows of L1's data move."""
    call = "transform_weights_for_mega_moe_sm90"
    data, scales = split_pair(call, "l1_weights", l1_weights)
    split_pair(call, "l2_weights", l2_weights)
    return (_interleaved(call, "l1_weights[0]", data), scales), l2_weights


def check_matrices(call: str, name: str, tensor: Any, row_multiple: int = 1) -> None:
    if not isinstance(tensor, Tensor):
        raise wrong_type(call, name, tensor, "a PyTorch tensor")
    if tensor.dim() != 3:
        raise RuntimeError(f"{call}: {name} has shape {list(tensor.shape)}. Make it [local experts, rows, columns].")
    if tensor.shape[1] % row_multiple:
        raise RuntimeError(
            f"{call}: {name} has shape {list(tensor.shape)}, but its rows must be a multiple of {row_multiple}. Pad it."
        )


def _interleaved(call: str, name: str, tensor: Tensor) -> Tensor:
    check_matrices(call, name, tensor, 2 * INTERLEAVED_ROWS)
    return _swap_rows(tensor, 2, tensor.shape[1] // (2 * INTERLEAVED_ROWS), INTERLEAVED_ROWS)


def _shuffled(scales: Tensor) -> Tensor:
    return _swap_rows(scales, _SHUFFLED_ROWS // _SHUFFLE_RUN, _SHUFFLE_RUN, 1)


def _swap_rows(tensor: Tensor, outer: int, inner: int, run: int) -> Tensor:
    """A copy with the same strides, in which each `outer` x `inner` runs of rows are transposed."""
    result = tensor.new_empty_strided(tensor.shape, tensor.stride())
    if tensor.numel():
        source = torch.unflatten(tensor.detach(), 1, (-1, outer, inner, run))
        torch.unflatten(result, 1, (-1, inner, outer, run)).copy_(source.transpose(2, 3))
    return result
