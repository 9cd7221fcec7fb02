"""Tokens as they travel between ranks. One row holds all that belongs to a token, so that one transfer moves it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_WORD = torch.int32  # rows are copied in words, which PyTorch does faster than bytes
_ROW_ALIGNMENT = 16


class Tokens(NamedTuple):
    """Each tensor has one row for each token. `scales` is None for BF16 data."""

    data: Tensor
    scales: Tensor | None
    topk_idx: Tensor
    topk_weights: Tensor

    @property
    def x(self) -> Tensor | tuple[Tensor, Tensor]:
        return self.data if self.scales is None else (self.data, self.scales)

    def first(self, count: int) -> Tokens:
        scales = None if self.scales is None else self.scales[:count]
        return Tokens(self.data[:count], scales, self.topk_idx[:count], self.topk_weights[:count])


class RowFormat(NamedTuple):
    """A row is the data, the experts as int64, their FP32 weights, and any scales. It and the data end at 16 bytes."""

    hidden: int
    topk: int
    scale_columns: int  # 0 for BF16 data
    packed_scales: bool

    def empty(self, count: int, device: torch.device) -> Tensor:
        words = -(-sum(self._words()) * _WORD.itemsize // _ROW_ALIGNMENT) * _ROW_ALIGNMENT // _WORD.itemsize
        return torch.empty(count, words, dtype=_WORD, device=device)

    def pack(self, tokens: Tokens, rows: Tensor) -> None:
        data = _as_words(tokens.data, self._words()[0])
        parts = [data, _as_words(tokens.topk_idx.long()), _as_words(tokens.topk_weights.float())]
        if tokens.scales is not None:
            parts.append(_as_words(tokens.scales))
        if spare := rows.shape[1] - sum(self._words()):
            parts.append(data[:, :spare])  # never read, but a row that is written whole takes one kernel
        torch.cat(parts, dim=1, out=rows)

    def unpack(self, rows: Tensor) -> Tokens:
        """Views of `rows`."""
        words = self._words()
        data, topk_idx, topk_weights, scales = rows[:, : sum(words)].split_with_sizes(words, dim=1)
        return Tokens(
            data.view(self._data_dtype())[:, : self.hidden],
            scales.view(torch.int32 if self.packed_scales else torch.float32) if self.scale_columns else None,
            topk_idx.view(torch.int64),
            topk_weights.view(torch.float32),
        )

    def _data_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.scale_columns else torch.bfloat16

    def _words(self) -> Sequence[int]:
        data_bytes = -(-self.hidden * self._data_dtype().itemsize // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        return data_bytes // _WORD.itemsize, 2 * self.topk, self.topk, self.scale_columns


def _as_words(matrix: Tensor, words: int | None = None) -> Tensor:
    """The bits of each row, padded to `words`. They are copied only if they cannot be viewed so."""
    columns = matrix.shape[1] if words is None else words * _WORD.itemsize // matrix.itemsize
    is_aligned = all(
        step * matrix.itemsize % _WORD.itemsize == 0 for step in (matrix.stride(0), matrix.storage_offset())
    )
    if columns != matrix.shape[1] or matrix.stride(1) != 1 or not is_aligned:
        padded = matrix.new_empty(len(matrix), columns)
        padded[:, : matrix.shape[1]] = matrix
        matrix = padded
    return matrix.view(_WORD)
