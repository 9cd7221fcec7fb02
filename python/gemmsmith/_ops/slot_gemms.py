"""The weights and the grouped GEMMs of an expert layer in training, whose rows are its sorted slots."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith._ops import formats
from gemmsmith._ops.grouped_mm import multiply_row_groups
from gemmsmith._ops.k_grouped import k_grouped_bf16_gemm_tn_contiguous
from gemmsmith._ops.m_grouped import m_grouped_bf16_gemm_nt_contiguous
from gemmsmith._ops.quantize import MX_BLOCK, TOKEN_BLOCK, WEIGHT_BLOCK, dequantize, quantize
from gemmsmith._ops.slots import Slots
from gemmsmith._ops.weight_pair import weight_pair
from gemmsmith._torch.decorator import operator

_DEQUANTIZED_PARTS = 8  # so that the FP32 values of one part take a quarter of the BF16 result's memory


class Weights(NamedTuple):
    """One of the layer's two weights, [E, N, K]."""

    data: Tensor
    scales: Tensor | None = None

    def operand(self, quantizes: bool = False) -> Any:
        """As `moe` takes it."""
        if self.scales is not None:
            return self.data, self.scales
        return weight_pair(self.data) if quantizes else self.data

    def or_its_copy(self) -> "Weights":
        """The FP8 copy that a master weight of `gemmsmith.nn` carries, or else the same weights."""
        pair = getattr(self.data, "cached_pair", None)
        return Weights(*pair) if pair else self

    def transposed(self) -> "Weights":
        return Weights(self.data.mT, None if self.scales is None else self.scales.mT)

    def is_block_fp8(self) -> bool:
        """Whether it is E4M3 with FP32 scales for blocks of 128 x 128, which fit its transpose too."""
        if not isinstance(self.scales, Tensor) or self.data.dim() != 3:
            return False
        has_types = (self.data.dtype, self.scales.dtype) == (torch.float8_e4m3fn, torch.float32)
        return has_types and list(self.scales.shape) == _scale_shape(self.data.shape, WEIGHT_BLOCK)


class Fp8Gemms:
    """Products with weights, by the recipe of `nn.Linear`."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots

    def operand(self, matrix: Tensor, *, of_tokens: bool = False) -> Any:
        """What `product` takes. The matrix has a row for each slot or, with `of_tokens`, for each token."""
        tokens = self.slots.tokens
        if of_tokens and torch._C._are_functorch_transforms_active():  # PyTorch 2.11 cannot vmap a view as bytes
            return self.operand(matrix.index_select(0, tokens))
        data, scales = quantize(matrix, aligned=True)
        if of_tokens:  # each token is quantised once, and copied in FP8
            data = data.view(torch.uint8).index_select(0, tokens).view(data.dtype)
            scales = scales.mT.index_select(1, tokens).mT
        return data, scales

    def product(self, operand: Any, weights: Weights) -> Tensor:
        """BF16 [slots, N]: each row times the transpose of its expert's weight, or zeros if it has no expert."""
        result: Tensor = operand[0].new_empty((operand[0].shape[0], weights.data.shape[1]), dtype=torch.bfloat16)
        multiply_row_groups(operand, weights.operand(quantizes=True), result, self.slots.ends)
        return result


class Bf16Gemms:
    """The same in BF16, for weights without scales, and those weights' gradients."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        ends = slots.ends
        places = torch.arange(slots.tokens.shape[0], dtype=torch.int32, device=ends.device)
        self.experts = torch.searchsorted(ends, places, right=True, out_int32=True).where(places < ends[-1], -1)
        self.lengths = ends.diff(prepend=ends.new_zeros(1))

    def operand(self, matrix: Tensor, *, of_tokens: bool = False) -> Tensor:
        return matrix.index_select(0, self.slots.tokens) if of_tokens else matrix

    def product(self, operand: Tensor, weights: Weights) -> Tensor:
        result = operand.new_empty((operand.shape[0], weights.data.shape[1]))
        m_grouped_bf16_gemm_nt_contiguous(operand, weights.data, result, self.experts)
        return result

    def weight_gradient(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        """`left.T @ right` over each expert's rows."""
        result = left.new_empty((self.lengths.shape[0], left.shape[1], right.shape[1]), dtype=dtype)
        k_grouped_bf16_gemm_tn_contiguous(left, right, result, None, self.lengths)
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
