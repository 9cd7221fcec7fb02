"""Checks of the attention indexer's logits."""

import math

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness.cases import Operand, RandomData
from gemmsmith._harness.checks.common import Result, compare, exact_values, int32_vector
from gemmsmith.utils.math import cast_back_from_fp4, per_token_cast_to_fp4

_HEAD_SIZE = 128  # of the indexer
_KEYS = 700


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


def fp4_logits(paged: bool, device: torch.device) -> Result:
    queries, heads, page_size = 5, 40, 20
    data = RandomData(device, fp8=False)
    q, q_scales, real_q = _fp4_rows(data.addend((queries, heads, _HEAD_SIZE)))
    keys, key_scales, real_keys = _fp4_rows(data.addend((_KEYS, _HEAD_SIZE)))
    weights = data.addend((queries, heads))
    ends = int32_vector(device, [_KEYS - 151 * query for query in range(queries)])
    starts = torch.zeros_like(ends)
    if paged:
        pages = _KEYS // page_size
        cache = torch.cat([part.view(torch.uint8).view(pages, -1) for part in (keys, key_scales)], 1)
        cache = cache.view(pages, page_size, 1, -1).flip(0)
        table = int32_vector(device, list(reversed(range(pages))))[None]
        request = (q[None], q_scales[None])
        logits = gemmsmith.fp8_fp4_paged_mqa_logits(request, cache, weights, ends[None], table, None, _KEYS, True)
    else:
        logits = gemmsmith.fp8_fp4_mqa_logits((q, q_scales), (keys, key_scales), weights, starts, ends)
    return _compare_logits(logits, real_q, real_keys.expand(queries, -1, -1), weights, starts, ends)


def _fp4_rows(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Heads or keys in FP4, a word of scales for each, and what they stand for."""
    rows = values.shape[:-1]
    data, words = per_token_cast_to_fp4(values.flatten(0, -2), True, gran_k=32, use_packed_ue8m0=True)
    real = cast_back_from_fp4(data, words, gran_k=32, use_packed_ue8m0=True)
    return data.view(*rows, -1), words.reshape(rows), real.double().view(values.shape)


def _indexer_inputs(queries: int, heads: int, keys: int, device: torch.device) -> tuple[Tensor, Operand, Tensor]:
    data = RandomData(device, fp8=True)
    q = data.operand((queries, heads, _HEAD_SIZE)).data
    return q, data.operand((keys, _HEAD_SIZE)), data.addend((queries, heads))


def _compare_logits(logits: Tensor, q: Tensor, keys: Tensor, weights: Tensor, starts: Tensor, ends: Tensor) -> Result:
    """`keys` has a matrix for each query. Logits outside a query's window must be -inf."""
    expected = ((q.double() @ keys.mT).relu() * weights[..., None]).sum(1)
    columns = torch.arange(_KEYS, device=logits.device)
    inside = (starts[:, None] <= columns) & (columns < ends[:, None])
    error, limit = compare(logits[inside], expected[inside])
    return error if logits[~inside].isneginf().all() else math.inf, limit
