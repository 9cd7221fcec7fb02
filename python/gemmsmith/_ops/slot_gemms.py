"""The grouped GEMMs of an expert layer in training, whose rows are the layer's slots, sorted by expert.

A slot is one token's choice of one expert. Tokens become slots only in the two `operand` methods, by a copy. A kernel
that gathers in its loads would take the tokens and `Slots.tokens` in its place.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith._ops import formats
from gemmsmith._ops.grouped_mm import multiply_padded_groups, multiply_row_groups, quantize_groups
from gemmsmith._ops.k_grouped import k_grouped_bf16_gemm_tn_contiguous
from gemmsmith._ops.m_grouped import m_grouped_bf16_gemm_nt_contiguous
from gemmsmith._ops.quantize import MX_BLOCK, TOKEN_BLOCK, WEIGHT_BLOCK, dequantize, quantize
from gemmsmith._ops.weight_pair import weight_pair
from gemmsmith._torch.decorator import operator

_DEQUANTIZED_PARTS = 8  # so that the FP32 values of one part take a quarter of the BF16 result's memory


class Slots(NamedTuple):
    """The sorted order. The slots that name no expert come after the last expert's end."""

    order: Tensor  # int32 [T * top-k]: each row's place in the flattened topk_idx
    rows: Tensor  # int32 [T, top-k]: each slot's row, or -1 if it names no expert
    ends: Tensor  # int32 [E]: the row at which each expert's slots end

    @classmethod
    def sorted(cls, topk_idx: Tensor, expert_map: Tensor | None, experts: int) -> "Slots":
        chosen = topk_idx.flatten()
        if expert_map is not None:
            is_mapped = (chosen >= 0) & (chosen < expert_map.shape[0])
            chosen = torch.cat([expert_map, expert_map.new_full((1,), -1)])[chosen.where(is_mapped, -1)]
        is_used = (chosen >= 0) & (chosen < experts)
        in_order, order = chosen.where(is_used, experts).int().sort(stable=True)
        numbers = torch.arange(experts, dtype=torch.int32, device=order.device)
        places = torch.arange(order.shape[0], dtype=torch.int32, device=order.device)
        rows = places.scatter(0, order, places).where(is_used, -1)
        ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
        return cls(order.int(), rows.view(topk_idx.shape), ends)

    @property
    def tokens(self) -> Tensor:
        """Each row's token."""
        return self.order // self.rows.shape[1]

    def column_of(self, values: Tensor) -> Tensor:
        """[T, top-k] as a column with an entry for each row."""
        return values.flatten().index_select(0, self.order).unsqueeze(1)

    def by_token(self, values: Tensor) -> Tensor:
        """A value for each row as [T, top-k], with 0 for the slots that name no expert."""
        return values.index_select(0, self.rows.flatten().clamp_min(0)).view(self.rows.shape).where(self.rows >= 0, 0)


class Weights(NamedTuple):
    """One of the layer's two weights, [E, N, K]."""

    data: Tensor
    scales: Tensor | None = None

    def operand(self, quantizes: bool = False) -> Any:
        """As `moe` takes it."""
        if self.scales is not None:
            return self.data, self.scales
        return weight_pair(self.data) if quantizes else self.data

    def transposed(self) -> "Weights":
        return Weights(self.data.mT, None if self.scales is None else self.scales.mT)

    def is_block_fp8(self) -> bool:
        """Whether it is E4M3 with FP32 scales for blocks of 128 x 128, which fit its transpose too."""
        if not isinstance(self.scales, Tensor) or self.data.dim() != 3:
            return False
        has_types = (self.data.dtype, self.scales.dtype) == (torch.float8_e4m3fn, torch.float32)
        return has_types and list(self.scales.shape) == _scale_shape(self.data.shape, WEIGHT_BLOCK)


class Operand(NamedTuple):
    """A matrix with a row for each slot, in the forms that the GEMMs read."""

    rows: Any  # for a product with weights
    columns: Any = None  # for a weight's gradient, whose sum runs over the slots
    lengths: Any = None  # of each expert's part of `columns`


class Fp8Gemms:
    """By the recipe of `nn.Linear`. Blocks along the slots start anew with each expert."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots

    def operand(self, matrix: Tensor, *, of_tokens: bool = False, with_columns: bool = False) -> Operand:
        if with_columns:
            parts = quantize_groups(matrix.index_select(0, self.slots.tokens) if of_tokens else matrix, self.slots.ends)
            return Operand(parts[:2], (parts[2].mT, parts[3].mT), parts[4])
        if of_tokens and torch._C._are_functorch_transforms_active():  # PyTorch 2.11 cannot vmap a view as bytes
            return self.operand(matrix.index_select(0, self.slots.tokens))
        data, scales = quantize(matrix, aligned=True)
        if of_tokens:  # each token is quantised once, and copied in FP8
            tokens = self.slots.tokens
            data = data.view(torch.uint8).index_select(0, tokens).view(data.dtype)
            scales = scales.mT.index_select(1, tokens).mT
        return Operand((data, scales))

    def product(self, operand: Operand, weights: Weights) -> Tensor:
        """BF16 [slots, N]: each row times the transpose of its expert's weight, or zeros if it has no expert."""
        data = operand.rows[0]
        result: Tensor = data.new_empty((data.shape[0], weights.data.shape[1]), dtype=torch.bfloat16)
        multiply_row_groups(operand.rows, weights.operand(quantizes=True), result, self.slots.ends)
        return result

    def weight_gradient(self, left: Operand, right: Operand, dtype: torch.dtype) -> Tensor:
        """`left.T @ right` over each expert's rows."""
        shape = self.slots.ends.shape[0], left.rows[0].shape[1], right.rows[0].shape[1]
        result: Tensor = left.rows[0].new_empty(shape, dtype=dtype)
        multiply_padded_groups(left.columns, right.columns, result, left.lengths)
        return result


class Bf16Gemms:
    """The same in BF16, for weights without scales."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        ends = slots.ends
        places = torch.arange(slots.order.shape[0], dtype=torch.int32, device=ends.device)
        self.experts = torch.searchsorted(ends, places, right=True, out_int32=True).where(places < ends[-1], -1)
        self.lengths = ends.diff(prepend=ends.new_zeros(1))

    def operand(self, matrix: Tensor, *, of_tokens: bool = False, with_columns: bool = False) -> Operand:
        rows = matrix.index_select(0, self.slots.tokens) if of_tokens else matrix
        return Operand(rows, rows if with_columns else None, self.lengths)

    def product(self, operand: Operand, weights: Weights) -> Tensor:
        result: Tensor = operand.rows.new_empty((operand.rows.shape[0], weights.data.shape[1]))
        m_grouped_bf16_gemm_nt_contiguous(operand.rows, weights.data, result, self.experts)
        return result

    def weight_gradient(self, left: Operand, right: Operand, dtype: torch.dtype) -> Tensor:
        shape = self.lengths.shape[0], left.rows.shape[1], right.rows.shape[1]
        result: Tensor = left.rows.new_empty(shape, dtype=dtype)
        k_grouped_bf16_gemm_tn_contiguous(left.columns, right.columns, result, None, left.lengths)
        return result


def _scale_shape(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    return [shape[0], (shape[1] + block[0] - 1) // block[0], (shape[2] + block[1] - 1) // block[1]]


def _empty_values(data: Tensor, **_: object) -> Tensor:
    return data.new_empty((*data.shape[:2], formats.columns_of(data)), dtype=torch.bfloat16)


@operator(fake=_empty_values, public_name="moe")
def dequantize_experts(data: Tensor, scales: Tensor) -> Tensor:
    """The BF16 values of weights that `moe` has accepted. The shape of the scales says what they cover."""
    values = _empty_values(data)
    if scales.dim() == 3:
        block = MX_BLOCK if formats.is_prepacked(data) else _block_of(values.shape, scales)
    else:  # one for each expert, for each of its halves or for each of its rows
        scales = scales.reshape(len(data), -1, 1)
        block = values.shape[1] // scales.shape[1], values.shape[2]
    for part, *pair in zip(*(tensor.chunk(_DEQUANTIZED_PARTS) for tensor in (values, data, scales)), strict=True):
        part.copy_(dequantize(pair, block))
    return values


def _block_of(shape: Sequence[int], scales: Tensor) -> tuple[int, int]:
    _, rows, columns = shape
    is_packed = scales.dtype == torch.int32
    if is_packed and MX_BLOCK[1] < columns <= TOKEN_BLOCK[1]:
        raise RuntimeError(
            f"moe: a weight's scales are one packed word for {columns} elements, which fits blocks of {MX_BLOCK[1]} "
            f"and of {TOKEN_BLOCK[1]}, so there is no backward pass. Pass them as float32, whose shape says which."
        )
    for height in (WEIGHT_BLOCK[0], 1, MX_BLOCK[1], rows):
        for width in (TOKEN_BLOCK[1], MX_BLOCK[1], columns):
            span = width * (formats.SCALES_PER_WORD if is_packed else 1)
            if list(scales.shape) == _scale_shape(shape, (height, span)):
                return height, width
    raise RuntimeError(
        f"moe: there is no backward pass for scales {list(scales.shape)} of a weight {list(shape)}. "
        "Quantise it in blocks of 128 x 128."
    )
