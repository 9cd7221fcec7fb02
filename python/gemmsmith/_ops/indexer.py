"""The attention indexer. Its results are PyTorch tensors, and PyTorch is imported on first use."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import Pair, Tensor, split_pair, to_flag, wrong_type
from gemmsmith._torch.decorator import operator

if TYPE_CHECKING:
    import torch

_ROW_BYTES = 1024  # the row stride of a result is a multiple of this
_SPARE_COLUMNS = 256  # and leaves this many after the last key of an uncompressed, unpaged result


def _fake_logits(q: Any, kv: Any, max_seqlen_k: int, logits_dtype: Any = None, **_: Any) -> torch.Tensor:
    data = q[0] if isinstance(q, list) else q
    if max_seqlen_k:
        return new_logits("fp8_fp4_mqa_logits", data, data.shape[0], max_seqlen_k, 0, logits_dtype)
    return new_logits("fp8_fp4_mqa_logits", data, data.shape[0], kv[0].shape[0], _SPARE_COLUMNS, logits_dtype)


def _fake_paged_logits(q: Any, max_context_len: int, logits_dtype: Any = None, **_: Any) -> torch.Tensor:
    data = q[0] if isinstance(q, list) else q
    rows = data.shape[0] * data.shape[1]
    return new_logits("fp8_fp4_paged_mqa_logits", data, rows, max_context_len, 0, logits_dtype)


def _fake_metadata(context_lens: torch.Tensor, num_sms: int, **_: Any) -> torch.Tensor:
    return context_lens.new_empty((num_sms + 1, 2))


@operator(fake=_fake_logits)
def fp8_mqa_logits(
    q: torch.Tensor,
    kv: Pair,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> torch.Tensor:
    """Scores each query against its window of keys: `scale[j] * sum_h weights[i, h] * relu(dot(q[i, h], kv[j]))`.

    It runs on the tensors' device. On a GPU it is queued on the current stream with no synchronisation, and may be
    captured in a CUDA graph. A backward pass through the result raises.

    Args:
        q: float8_e4m3fn [Q, H, D], with H up to 128 and D a multiple of 16 up to 256. Each head is contiguous and
            starts at a multiple of 16 bytes.
        kv: `(data, scales)`: float8_e4m3fn [L, D], whose rows are aligned like the heads of `q`, and float32 [L].
        weights: [Q, H] in float32, bfloat16 or float16. They may be negative.
        cu_seq_len_k_start: int32 [Q], the first key of each query's window.
        cu_seq_len_k_end: int32 [Q], the key after its last. A window may be empty, and is cut off at L.
        clean_logits: Fills each row outside its window with -inf. Otherwise those entries are unspecified.
        max_seqlen_k: If positive, the result has this many columns, and each window starts at column 0.
            `clean_logits` must then be False.

    Returns:
        float32 [Q, L] or [Q, max_seqlen_k], with a row stride that is a multiple of 1024 bytes.

    Raises:
        RuntimeError: A shape, dtype, stride or device is wrong.
        TypeError: An argument is not of the type shown.
    """
    keys = (kv, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k)
    return _unpaged("fp8_mqa_logits", q, None, weights, keys, clean_logits, None)


@operator(fake=_fake_logits)
def fp8_fp4_mqa_logits(
    q: Sequence[torch.Tensor | None],
    kv: Pair,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`fp8_mqa_logits` for FP8, MXFP8 or MXFP4, with logits of float32 (None) or bfloat16.

    For FP8, `q` is `(q, None)`. For MXFP8, `q` has int32 [Q, H] as its scales, and `kv` int32 [L]. Each int32 holds a
    UE8M0 scale for every 32 elements, lowest byte first, and D is 32, 64, 96 or 128. MXFP4 has such scales too, and
    its data is int8 with a last size of D / 2.
    """
    call = "fp8_fp4_mqa_logits"
    data, scales = split_queries(call, q)
    keys = (kv, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k)
    return _unpaged(call, data, scales, weights, keys, clean_logits, logits_dtype)


@operator(fake=_fake_paged_logits)
def fp8_paged_mqa_logits(
    q: torch.Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> torch.Tensor:
    """The logits of `fp8_mqa_logits` for a batch of requests, whose keys lie in pages.

    Args:
        q: float8_e4m3fn [B, next_n, H, D], aligned as for `fp8_mqa_logits`. Its first two dimensions flatten into one.
        kv_cache: uint8 [pages, block_kv, 1, D + 4]. The shape does not describe the bytes: a page holds all its
            float8_e4m3fn keys, and then their float32 scales. The stride of the pages may be padded to any multiple
            of 4.
        weights: [B * next_n, H] in float32, bfloat16 or float16.
        context_lens: int32 [B, next_n], the keys that each token sees. Or [B], the keys that each request's last token
            sees; each token before it then sees one fewer.
        block_table: int32 [B, max_pages]. Key j of request b is slot `j % block_kv` of page
            `block_table[b, j // block_kv]`. Entries past the context may hold anything.
        schedule_meta: What `get_paged_mqa_logits_metadata` returned, for any arguments, or None. It is never read.
        max_context_len: The columns of the result.
        clean_logits: Fills each row past its length with -inf. Otherwise those entries are unspecified.
        indices: int32 [B], a hint that neighbouring requests read the same pages. It has no effect on the result.

    Returns:
        float32 [B * next_n, max_context_len], with a row stride that is a multiple of 1024 bytes.

    Raises:
        RuntimeError: A shape, dtype, stride or device is wrong.
        TypeError: An argument is not of the type shown.
    """
    keys = (kv_cache, context_lens, block_table, schedule_meta, max_context_len, indices)
    return _paged("fp8_paged_mqa_logits", q, None, weights, keys, clean_logits, None)


@operator(fake=_fake_paged_logits)
def fp8_fp4_paged_mqa_logits(
    q: Sequence[torch.Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype | None = None,
    indices: Tensor | None = None,
) -> torch.Tensor:
    """`fp8_paged_mqa_logits` for FP8, MXFP8 or MXFP4, with logits of float32 (None) or bfloat16.

    The formats are those of `fp8_fp4_mqa_logits`. If `q` has scales, which are int32 [B, next_n, H], a page holds its
    keys and then an int32 for each. For MXFP4, `kv_cache` is [pages, block_kv, 1, D / 2 + 4].
    """
    call = "fp8_fp4_paged_mqa_logits"
    data, scales = split_queries(call, q)
    keys = (kv_cache, context_lens, block_table, schedule_meta, max_context_len, indices)
    return _paged(call, data, scales, weights, keys, clean_logits, logits_dtype)


@operator(fake=_fake_metadata)
def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> torch.Tensor:
    """A `schedule_meta` for the paged calls: int32 zeros [num_sms + 1, 2], on the device of `context_lens`.

    The kernel balances its own work from the lengths, so this carries nothing and never goes out of date. The
    arguments are those of `fp8_paged_mqa_logits`, with the keys of a page and a positive number of SMs.
    """
    call = "get_paged_mqa_logits_metadata"
    _check_torch_tensor(call, "context_lens", context_lens)
    native.check_paged_mqa_logits_metadata(context_lens, block_kv, num_sms, indices)
    return context_lens.new_zeros((num_sms + 1, 2))


def split_queries(call: str, q: Any) -> Any:
    if isinstance(q, (tuple, list)) and len(q) == 2:
        return q
    raise wrong_type(call, "q", q, "the pair (q, None), or for MXFP8 and MXFP4 (q, q_scales)")


def _unpaged(
    call: str, q: Any, q_scales: Any, weights: Any, keys: tuple[Any, ...], clean_logits: Any, dtype: Any
) -> torch.Tensor:
    kv, starts, ends, max_seqlen_k = keys
    data, scales = split_pair(call, "kv", kv)
    clean_logits = to_flag(call, "clean_logits", clean_logits)
    _check_torch_tensor(call, "q", q)
    _check_torch_tensor(call, "kv", data)
    rows = q.shape[0] if q.ndim == 3 and data.ndim == 2 else 0
    if max_seqlen_k or data.ndim != 2:
        logits = new_logits(call, q, rows, max_seqlen_k, 0, dtype)
    else:
        logits = new_logits(call, q, rows, data.shape[0], _SPARE_COLUMNS, dtype)
    getattr(native, call)(q, q_scales, weights, logits, clean_logits, data, scales, starts, ends, max_seqlen_k)
    return logits


def _paged(
    call: str, q: Any, q_scales: Any, weights: Any, keys: tuple[Any, ...], clean_logits: Any, dtype: Any
) -> torch.Tensor:
    clean_logits = to_flag(call, "clean_logits", clean_logits)
    _check_torch_tensor(call, "q", q)
    _, _, _, _, max_context_len, _ = keys
    shape = q.shape
    logits = new_logits(call, q, shape[0] * shape[1] if len(shape) == 4 else 0, max_context_len, 0, dtype)
    getattr(native, call)(q, q_scales, weights, logits, clean_logits, *keys)
    return logits


@functools.cache
def _torch() -> Any:
    """The module `torch`. This is cheaper than an import statement in every call."""
    import torch

    return torch


def _check_torch_tensor(call: str, name: str, value: object) -> None:
    if not isinstance(value, _torch().Tensor):
        raise wrong_type(call, name, value, "a PyTorch tensor")


def new_logits(call: str, q: torch.Tensor, rows: int, columns: int, spare: int, dtype: Any) -> torch.Tensor:
    """Uninitialised logits. The last row has its padding too, since callers' kernels may read whole strides."""
    pytorch = _torch()
    if dtype is None:
        dtype = pytorch.float32
    elif dtype is not pytorch.float32 and dtype is not pytorch.bfloat16:
        if not isinstance(dtype, pytorch.dtype):
            raise wrong_type(call, "logits_dtype", dtype, "a PyTorch dtype")
        raise RuntimeError(f"{call}: logits_dtype is {dtype}, but must be torch.float32 or torch.bfloat16.")
    if not 0 <= columns < 2**31:
        columns = 0  # the library names the bad argument before it looks at the logits
    stride = columns + spare + -(columns + spare) % (_ROW_BYTES // dtype.itemsize)
    logits: torch.Tensor = pytorch.empty(rows, stride, dtype=dtype, device=q.device)
    # In place, which is cheaper than making a view.
    return logits if stride == columns else logits.as_strided_((rows, columns), (stride, 1))
