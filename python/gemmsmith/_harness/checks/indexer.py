"""Checks of the attention indexer's logits."""

import math
from typing import Any

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness.cases import Operand, RandomData
from gemmsmith._harness.checks.common import Result, compare, exact_values, int32_vector
from gemmsmith.utils.math import cast_back_from_fp4, cast_back_from_fp8, per_token_cast_to_fp4, per_token_cast_to_fp8

_HEAD_SIZE = 128  # of the indexer
_KEYS = 700
_PAGE_SIZE = 48  # of the MX formats' checks


def flat_logits(heads: int, dtype: torch.dtype, device: torch.device) -> Result:
    queries = 37
    q, keys, weights = _indexer_inputs(queries, heads, _KEYS, device)
    starts = int32_vector(device, [3 * query for query in range(queries)])
    ends = int32_vector(device, [19 * query for query in range(queries)])
    arguments = ((keys.data, keys.pair()[1].flatten()), weights, starts, ends)
    if dtype == torch.float32:
        logits = gemmsmith.fp8_mqa_logits(q, *arguments)
    else:
        logits = gemmsmith.fp8_fp4_mqa_logits((q, None), *arguments, logits_dtype=dtype)
    return _compare_logits(logits, q, exact_values(keys).expand(queries, -1, -1), weights, starts, ends)


def paged_logits(next_n: int, dtype: torch.dtype, device: torch.device) -> Result:
    lengths = [_KEYS, 3, 129]
    batch, heads, page_size = len(lengths), 64, 64
    pages = batch * math.ceil(_KEYS / page_size)
    q, keys, weights = _indexer_inputs(batch * next_n, heads, pages * page_size, device)
    cache = torch.cat([part.view(torch.uint8).view(pages, -1) for part in keys.pair()], 1).view(pages, page_size, 1, -1)
    table = int32_vector(device, list(reversed(range(pages)))).view(batch, -1)
    ends = int32_vector(device, [length - later for length in lengths for later in reversed(range(next_n))])
    context_lens = ends.view(batch, next_n)
    schedule = gemmsmith.get_paged_mqa_logits_metadata(context_lens, page_size, 1)
    by_request = q.view(batch, next_n, heads, _HEAD_SIZE)
    arguments = (cache, weights, context_lens, table, schedule, _KEYS, True)
    if dtype == torch.float32:
        logits = gemmsmith.fp8_paged_mqa_logits(by_request, *arguments)
    else:
        logits = gemmsmith.fp8_fp4_paged_mqa_logits((by_request, None), *arguments, logits_dtype=dtype)
    seen = exact_values(keys).view(pages, page_size, _HEAD_SIZE)[table.long()].flatten(1, 2)[:, :_KEYS]
    return _compare_logits(logits, q, seen.repeat_interleave(next_n, 0), weights, torch.zeros_like(ends), ends)


def mx_logits(fp4: bool, paged: bool, device: torch.device) -> Result:
    case = _MxCase(fp4, paged, device)
    if paged:
        keys = case.keys, case.weights, case.ends, case.table, None, _KEYS
        logits = gemmsmith.fp8_fp4_paged_mqa_logits(case.q, *keys, True)
    else:
        logits = gemmsmith.fp8_fp4_mqa_logits(case.q, case.keys, case.weights, case.starts, case.ends)
    return _compare_logits(logits, case.real_q, case.real_keys, case.weights, case.starts, case.ends)


def sparse_logits(fp4: bool, paged: bool, size: int, device: torch.device) -> Result:
    """Each query scores every third block of `size` keys."""
    case = _MxCase(fp4, paged, device)
    blocks = 64 // size
    indices = int32_vector(device, [3 * block + query % 3 for query in range(5) for block in range(blocks)]).view(5, -1)
    choice = indices, case.q[0].dtype, size
    if paged:
        metadata = gemmsmith.get_paged_sparse_mqa_logits_metadata(case.ends, case.table, None, _PAGE_SIZE, *choice)
        logits = gemmsmith.fp8_fp4_paged_sparse_mqa_logits(case.q, case.keys, case.weights, metadata, blocks, size)
    else:
        metadata = gemmsmith.get_sparse_mqa_logits_metadata(case.starts, case.ends, _KEYS, *choice, True)
        logits = gemmsmith.fp8_fp4_sparse_mqa_logits(case.q, case.keys, case.weights, metadata, blocks, size)
    keys = ((size * indices + case.starts[:, None])[..., None] + torch.arange(size, device=device)).flatten(1)
    return compare(logits, _expected_logits(case.real_q, case.real_keys, case.weights).gather(1, keys.long()))


class _MxCase:
    """Five queries and their keys in MXFP4 or MXFP8, as the unpaged or the paged call takes them."""

    def __init__(self, fp4: bool, paged: bool, device: torch.device) -> None:
        queries, heads, pages = 5, 40, math.ceil(_KEYS / _PAGE_SIZE)
        data = RandomData(device, fp8=False)
        q, q_scales, self.real_q = _mx_rows(data.addend((queries, heads, _HEAD_SIZE)), fp4)
        keys, key_scales, real_keys = _mx_rows(data.addend((pages * _PAGE_SIZE, _HEAD_SIZE)), fp4)
        self.real_keys = real_keys[:_KEYS]
        self.weights = data.addend((queries, heads))
        self.starts = int32_vector(device, [0 if paged else query for query in range(queries)])
        self.ends = int32_vector(device, [_KEYS - 101 * query for query in range(queries)])
        self.table = int32_vector(device, list(reversed(range(pages)))).expand(queries, -1)
        cache = torch.cat([part.view(torch.uint8).view(pages, -1) for part in (keys, key_scales)], 1).flip(0)
        self.q = (q[:, None], q_scales[:, None]) if paged else (q, q_scales)
        self.keys: Any = cache.view(pages, _PAGE_SIZE, 1, -1) if paged else (keys[:_KEYS], key_scales[:_KEYS])


def _mx_rows(values: Tensor, fp4: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Heads or keys in MXFP4 or MXFP8, a word of scales for each, and what they stand for."""
    rows = values.shape[:-1]
    cast, cast_back = (
        (per_token_cast_to_fp4, cast_back_from_fp4) if fp4 else (per_token_cast_to_fp8, cast_back_from_fp8)
    )
    data, words = cast(values.flatten(0, -2), True, gran_k=32, use_packed_ue8m0=True)
    real = cast_back(data, words, gran_k=32, use_packed_ue8m0=True)
    return data.view(*rows, -1), words.reshape(rows), real.double().view(values.shape)


def _expected_logits(q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    return ((q.double() @ keys.mT).relu() * weights[..., None]).sum(1)


def _indexer_inputs(queries: int, heads: int, keys: int, device: torch.device) -> tuple[Tensor, Operand, Tensor]:
    data = RandomData(device, fp8=True)
    q = data.operand((queries, heads, _HEAD_SIZE)).data
    return q, data.operand((keys, _HEAD_SIZE)), data.addend((queries, heads))


def _compare_logits(logits: Tensor, q: Tensor, keys: Tensor, weights: Tensor, starts: Tensor, ends: Tensor) -> Result:
    """`keys` is one matrix, or one for each query. Logits outside a query's window must be -inf."""
    expected = _expected_logits(q, keys, weights)
    columns = torch.arange(_KEYS, device=logits.device)
    inside = (starts[:, None] <= columns) & (columns < ends[:, None])
    error, limit = compare(logits[inside], expected[inside])
    return error if logits[~inside].isneginf().all() else math.inf, limit
