"""What one rank's arguments to an expert layer must be, and what they tell the other ranks."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith._distributed.token_rows import RowFormat, Tokens
from gemmsmith._ffi.arguments import split_pair, stored_pair, wrong_type
from gemmsmith._ops.formats import SCALES_PER_WORD, is_prepacked
from gemmsmith._torch.eager import fault_of

_SCALE_BLOCKS = (128, 32)


class Terms(NamedTuple):
    """What all ranks must agree on. The names appear in errors."""

    hidden_size: int
    top_k: int
    scale_columns: int
    packed_scales: int
    local_experts: int
    bytes_per_sum: int


def data_of(operand: Any) -> Any:
    return stored_pair(operand)[0] if isinstance(operand, tuple | list) and operand else operand


def tokens_of(call: str, x: Any, topk_idx: Any, topk_weights: Any) -> Tokens:
    is_pair = isinstance(x, tuple | list)
    data, scales = split_pair(call, "x", x) if is_pair else (x, None)
    tokens = Tokens(data, scales, topk_idx, topk_weights)
    for name, tensor in _named(tokens):
        _check_matrix(call, name, tensor)
    if is_pair:
        _check_matrix(call, "x's scale tensor", scales)
    return tokens


def _named(tokens: Tokens) -> list[tuple[str, Tensor]]:
    scales = [] if tokens.scales is None else [("x's scale tensor", tokens.scales)]
    return [("x", tokens.data), *scales, ("topk_idx", tokens.topk_idx), ("topk_weights", tokens.topk_weights)]


def _check_matrix(call: str, name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise wrong_type(call, name, tensor, "a PyTorch tensor")
    if tensor.dim() != 2:
        raise RuntimeError(f"{call}: {name} has shape {list(tensor.shape)}. Make it 2-D, with a row for each token.")


def check_rows(call: str, tokens: Tokens, out: Any, capacity: int | None, device: torch.device) -> None:
    """Checks the tokens' row counts and devices, which the layer's own checks miss when it is tried on no tokens."""
    named = _named(tokens)
    if out is not None:
        _check_matrix(call, "out", out)
        named.append(("out", out))
    count = len(tokens.data)
    for name, tensor in named:
        if len(tensor) != count:
            raise RuntimeError(
                f"{call}: {name} has shape {list(tensor.shape)}, but x has {count} tokens. Give it a row for each."
            )
        if fault := fault_of(tensor, is_written=tensor is out):
            raise RuntimeError(f"{call}: {name} {fault}")
        if tensor.device != device:
            raise RuntimeError(f"{call}: {name} is on {tensor.device}, but the layer runs on {device}. Move it there.")
    if capacity is not None and count > capacity:
        raise RuntimeError(
            f"{call}: x has {count} tokens, but max_tokens_per_rank is {capacity}. Raise it on every rank."
        )


def terms_of(tokens: Tokens, block: int, w_down: Any, sum_dtype: torch.dtype) -> Terms | None:
    """This rank's terms. None unless two arguments agree on each size, since a wrong one would break a collective.

    `block` is the one in which BF16 tokens are quantised for quantised weights.
    """
    weights = data_of(w_down)
    hidden = tokens.data.shape[1]
    topk = tokens.topk_idx.shape[1]
    if not isinstance(weights, Tensor) or weights.dim() != 3 or sum_dtype not in (torch.bfloat16, torch.float32):
        return None
    if weights.shape[1] != hidden or tokens.topk_weights.shape[1] != topk:
        return None
    is_quantized = weights is not w_down
    if is_quantized != (weights.itemsize == 1 or is_prepacked(weights)):
        return None

    is_packed = tokens.scales is not None and tokens.scales.dtype == torch.int32
    possible_columns = [math.ceil(hidden / size / (SCALES_PER_WORD if is_packed else 1)) for size in _SCALE_BLOCKS]
    if tokens.scales is None:
        columns = math.ceil(hidden / block) if is_quantized else 0
    elif is_quantized and tokens.scales.shape[1] in possible_columns:
        columns = tokens.scales.shape[1]
    else:
        return None
    return Terms(hidden, topk, columns, int(is_packed), len(weights), sum_dtype.itemsize)


def format_of(terms: Terms) -> RowFormat:
    return RowFormat(terms.hidden_size, terms.top_k, terms.scale_columns, bool(terms.packed_scales))
