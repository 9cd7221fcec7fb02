"""The slots of an expert layer in training, sorted by expert. A slot is one token's choice of one expert."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith._ffi import native
from gemmsmith._ops.moe import combine
from gemmsmith._ops.quantize import TOKEN_BLOCK
from gemmsmith._torch.decorator import operator


class Slots(NamedTuple):
    """Each slot has a row. The order is stable, and the slots that name no expert come after the last expert's end."""

    tokens: Tensor  # int32 [T * top-k]: each row's token
    weights: Tensor  # FP32 [T * top-k]: each row's routing weight
    rows: Tensor  # int32 [T, top-k]: each slot's row, or -1 if it names no expert
    ends: Tensor  # int32 [E]: the row at which each expert's slots end
    padded_lengths: Tensor  # int32 [E]: each expert's rows, rounded up to whole tiles
    tiles: Tensor  # int32 [tiles, 2]: the first row and the length of each run of up to 128 rows of one expert

    def by_token(self, values: Tensor) -> Tensor:
        """A value for each row as [T, top-k], with 0 for the slots that name no expert."""
        return torch.nn.functional.pad(values, (0, 1)).take(self.rows.long())

    def summed(self, matrix: Tensor) -> Tensor:
        """The sum of each token's rows."""
        sums = matrix.new_empty((self.rows.shape[0], matrix.shape[1]))
        combine(sums, matrix, self.rows)
        return sums


def _empty_slots(topk_idx: Tensor, experts: int, **_: object) -> tuple[Tensor, ...]:
    slots = topk_idx.numel()
    tiles: Any = torch.sym_min(slots, slots // TOKEN_BLOCK[1] + experts)  # each expert may end in a partial one
    shapes = (slots,), topk_idx.shape, (experts,), (experts,), (tiles, 2)
    tokens, *others = (topk_idx.new_empty(shape, dtype=torch.int32) for shape in shapes)
    return tokens, topk_idx.new_empty(slots, dtype=torch.float32), *others


@operator(fake=_empty_slots, public_name="moe")
def sort_slots(
    topk_idx: Tensor, topk_weights: Tensor, expert_map: Tensor | None, experts: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Slots`, for a routing that `moe` has accepted."""
    slots = Slots(*_empty_slots(topk_idx, experts))
    native.sort_slots(*slots, topk_idx, topk_weights, expert_map)
    return tuple(slots)  # type: ignore[return-value]
