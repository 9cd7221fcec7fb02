"""The indexer's logits in both of DeepGEMM's argument orders, which SGLang uses side by side.

Up to 2.6.1 the options began with `clean_logits`. Now they do not, and the first one's type tells the orders apart.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._ffi.arguments import check_integer, check_torch_tensor

Queries = Tensor | Sequence[Tensor | None]

_UNPAGED = ("clean_logits", "max_seqlen_k", "logits_dtype", "schedule_meta")
_PAGED = ("clean_logits", "logits_dtype", "indices")


def fp8_fp4_mqa_logits(
    q: Queries,
    kv: Sequence[Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    *options: Any,
    clean_logits: bool | None = None,
    max_seqlen_k: int | None = None,
    logits_dtype: torch.dtype | None = None,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """`gemmsmith.fp8_fp4_mqa_logits`. By default the logits are bfloat16 if `weights` is. `schedule_meta` is not read.

    By position, the options are `max_seqlen_k[, logits_dtype], schedule_meta`, or, if the first is a bool,
    `clean_logits, max_seqlen_k, logits_dtype`. `clean_logits` is True by default only without `max_seqlen_k`.
    """
    call = "fp8_fp4_mqa_logits"
    if options and not isinstance(options[0], bool):
        _check_width(call, options[0])
        options = None, options[0], *_with_dtype_first(options[1:])
    clean_logits, max_seqlen_k, logits_dtype, _ = _merged(
        call, _UNPAGED, options, (clean_logits, max_seqlen_k, logits_dtype, schedule_meta)
    )
    if max_seqlen_k is None:
        max_seqlen_k = 0
    if clean_logits is None:
        clean_logits = False
        if max_seqlen_k == 0:  # a branch, since under torch.compile the comparison itself may be symbolic
            clean_logits = True
    windows = cu_seq_len_k_start, cu_seq_len_k_end
    dtype = _dtype_of_logits(logits_dtype, weights)
    return gemmsmith.fp8_fp4_mqa_logits(_as_pair(q), kv, weights, *windows, clean_logits, max_seqlen_k, dtype)


def fp8_fp4_paged_mqa_logits(
    q: Queries,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    *options: Any,
    clean_logits: bool | None = None,
    logits_dtype: torch.dtype | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    """`gemmsmith.fp8_fp4_paged_mqa_logits`. By default the logits are bfloat16 if `weights` is.

    By position, the options are `[logits_dtype,] indices`, or, if the first is a bool, `clean_logits, logits_dtype,
    indices`.
    """
    call = "fp8_fp4_paged_mqa_logits"
    if options:
        if not isinstance(options[0], int):
            options = None, *_with_dtype_first(options)
        clean_logits, logits_dtype, indices = _merged(call, _PAGED, options, (clean_logits, logits_dtype, indices))
    keys = context_lens, block_table, schedule_meta, max_context_len
    dtype = _dtype_of_logits(logits_dtype, weights)
    clean = False if clean_logits is None else clean_logits
    return gemmsmith.fp8_fp4_paged_mqa_logits(_as_pair(q), kv_cache, weights, *keys, clean, dtype, indices)


def fp8_fp4_mqa_logits_legacy(
    q: Queries,
    kv: Sequence[Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """SGLang's name for `gemmsmith.fp8_fp4_mqa_logits`. `schedule_meta` is not read."""
    pair = _as_pair(q)
    windows = cu_seq_len_k_start, cu_seq_len_k_end
    return gemmsmith.fp8_fp4_mqa_logits(pair, kv, weights, *windows, clean_logits, max_seqlen_k, logits_dtype)


def get_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """A `schedule_meta` for the unpaged logits: one int32 zero. The kernel balances its own work from the windows."""
    check_torch_tensor("get_mqa_logits_metadata", "cu_seq_len_k_start", cu_seq_len_k_start)
    return cu_seq_len_k_start.new_zeros(1, dtype=torch.int32)


def _check_width(call: str, width: Any) -> None:
    if not isinstance(width, (int, torch.SymInt)):
        check_integer(call, "max_seqlen_k", width)
    if width < 1:
        raise RuntimeError(
            f"{call}: max_seqlen_k, the sixth argument, is {width}. Pass the longest window's length, at least 1. For "
            "a column for each key, pass clean_logits there as True or False."
        )


def _with_dtype_first(options: tuple[Any, ...]) -> tuple[Any, ...]:
    """vLLM's fork has `logits_dtype` before the last option, and the others have none."""
    return (None, *options) if len(options) == 1 and not isinstance(options[0], torch.dtype) else options


def _merged(call: str, names: Sequence[str], by_position: Sequence[Any], by_name: Sequence[Any]) -> list[Any]:
    """The value of each option. None means that it was not given."""
    if len(by_position) > len(names):
        raise TypeError(f"{call}: there are too many arguments. The last one is {names[-1]}.")
    values = list(by_name)
    for place, value in enumerate(by_position):
        if value is not None:
            if values[place] is not None:
                raise TypeError(f"{call}: {names[place]} was given both by position and by name. Give it once.")
            values[place] = value
    return values


def _dtype_of_logits(logits_dtype: torch.dtype | None, weights: object) -> torch.dtype | None:
    if logits_dtype is None and isinstance(weights, Tensor) and weights.dtype == torch.bfloat16:
        return torch.bfloat16
    return logits_dtype


def _as_pair(q: Any) -> Any:
    return (q, None) if isinstance(q, Tensor) else q
