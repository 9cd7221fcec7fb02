"""The indexer's logits for chosen blocks of keys. The results are PyTorch tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import Pair, Tensor, check_torch_tensor, split_pair, to_flag, wrong_type
from gemmsmith._ops.indexer import new_logits, split_queries
from gemmsmith._torch.decorator import operator

if TYPE_CHECKING:
    import torch

_HEADER_WORDS = 3  # of each query's metadata: kFirstEntryWord in kernels/common/indexer/sparse.h
_WORD_BYTES = 4


def _metadata_bytes(indices: torch.Tensor) -> int:
    return _WORD_BYTES * indices.shape[0] * (_HEADER_WORDS + indices.shape[1])


def _fake_metadata(sparse_kv_block_indices: torch.Tensor, **_: Any) -> torch.Tensor:
    import torch

    return sparse_kv_block_indices.new_empty(_metadata_bytes(sparse_kv_block_indices), dtype=torch.uint8)


def _fake_logits(q: Any, num_max_sparse_blocks: int, sparse_block_kv: int, **_: Any) -> torch.Tensor:
    return _new_logits("fp8_fp4_sparse_mqa_logits", q[0], num_max_sparse_blocks * sparse_block_kv)


@operator(fake=_fake_metadata)
def get_sparse_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    num_kv_tokens: int,
    sparse_kv_block_indices: torch.Tensor,
    qk_dtype: torch.dtype,
    sparse_block_kv: int,
    use_unaligned_ks: bool = False,
) -> torch.Tensor:
    """Resolves each query's blocks of keys, for any number of calls of `fp8_fp4_sparse_mqa_logits`.

    On a GPU it is one kernel with no synchronisation, and may be captured in a CUDA graph.

    Args:
        cu_seq_len_k_start: int32 [Q], the first key of each query's window.
        cu_seq_len_k_end: int32 [Q], the key after its last.
        num_kv_tokens: The rows of `kv`, at which windows are cut off.
        sparse_kv_block_indices: int32 [Q, num_max_sparse_blocks]. With B for `sparse_block_kv`, a row's first
            ceil(length of the window / B) entries are live, and entry v names the B keys from v * B.
        qk_dtype: That of the queries: float8_e4m3fn, or int8 for FP4. It has no effect on the result.
        sparse_block_kv: The keys of a block: 8 or 16.
        use_unaligned_ks: Entry v names the keys from v * B + start % B. Otherwise each start is a multiple of B.

    Returns:
        A uint8 vector, whose size follows from the shape of `sparse_kv_block_indices`. Its contents are private.

    Raises:
        RuntimeError: A shape, dtype, stride or device is wrong.
        TypeError: An argument is not of the type shown.
    """
    call = "get_sparse_mqa_logits_metadata"
    windows = cu_seq_len_k_start, cu_seq_len_k_end, num_kv_tokens, to_flag(call, "use_unaligned_ks", use_unaligned_ks)
    metadata = _new_metadata(call, sparse_kv_block_indices, qk_dtype)
    native.get_sparse_mqa_logits_metadata(sparse_kv_block_indices, sparse_block_kv, metadata, *windows)
    return metadata


@operator(fake=_fake_metadata)
def get_paged_sparse_mqa_logits_metadata(
    context_lens: Tensor,
    block_table: Tensor,
    indices: Tensor | None,
    page_kv: int,
    sparse_kv_block_indices: torch.Tensor,
    qk_dtype: torch.dtype,
    sparse_block_kv: int,
) -> torch.Tensor:
    """`get_sparse_mqa_logits_metadata` for `fp8_fp4_paged_sparse_mqa_logits`.

    Args:
        context_lens: int32 [Q], the keys that each query sees.
        block_table: int32 [Q, max_pages], the pages of each query's request.
        indices: int32 [Q], each query's request, or None. It is never read.
        page_kv: The keys of a page, a multiple of `sparse_block_kv`.
        sparse_kv_block_indices: int32 [Q, num_max_sparse_blocks], which counts blocks of the request's own keys.
        qk_dtype: That of the queries: float8_e4m3fn, or int8 for FP4.
        sparse_block_kv: The keys of a block: 8 or 16.
    """
    metadata = _new_metadata("get_paged_sparse_mqa_logits_metadata", sparse_kv_block_indices, qk_dtype)
    contexts = context_lens, block_table, indices, page_kv
    native.get_paged_sparse_mqa_logits_metadata(sparse_kv_block_indices, sparse_block_kv, metadata, *contexts)
    return metadata


@operator(fake=_fake_logits)
def fp8_fp4_sparse_mqa_logits(
    q: Sequence[torch.Tensor | None],
    kv: Pair,
    weights: Tensor,
    metadata: Tensor,
    num_max_sparse_blocks: int,
    sparse_block_kv: int,
    use_unaligned_ks: bool = False,
) -> torch.Tensor:
    """The logits of `fp8_fp4_mqa_logits`, for only the blocks of keys that `metadata` names.

    Args:
        q: `(data, scales)` in MXFP8 or MXFP4, as for `fp8_fp4_mqa_logits`.
        kv: `(data, scales)` in the same format.
        weights: [Q, H] in float32, bfloat16 or float16.
        metadata: What `get_sparse_mqa_logits_metadata` returned, for at least Q queries.
        num_max_sparse_blocks: The columns of the indices that it was made from.
        sparse_block_kv: As it was made with.
        use_unaligned_ks: It has no effect here, since the metadata has each block's first key.

    Returns:
        bfloat16 [Q, num_max_sparse_blocks * sparse_block_kv], with a row stride that is a multiple of 1024 bytes.
        Column `s * sparse_block_kv + t` is key t of entry s. Columns of entries that are not live, and of keys past
        the window's end, are unspecified.

    Raises:
        RuntimeError: A shape, dtype, stride or device is wrong.
        TypeError: An argument is not of the type shown.
    """
    call = "fp8_fp4_sparse_mqa_logits"
    to_flag(call, "use_unaligned_ks", use_unaligned_ks)
    return _logits(call, q, weights, (*split_pair(call, "kv", kv), metadata), num_max_sparse_blocks, sparse_block_kv)


@operator(fake=_fake_logits)
def fp8_fp4_paged_sparse_mqa_logits(
    q: Sequence[torch.Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    metadata: Tensor,
    num_max_sparse_blocks: int,
    sparse_block_kv: int,
) -> torch.Tensor:
    """`fp8_fp4_sparse_mqa_logits` for keys in pages, with the result of `get_paged_sparse_mqa_logits_metadata`.

    `q` and `kv_cache` are MXFP8 or MXFP4, as for `fp8_fp4_paged_mqa_logits`. The queries are [Q, 1, H, D or D / 2].
    """
    call = "fp8_fp4_paged_sparse_mqa_logits"
    return _logits(call, q, weights, (kv_cache, metadata), num_max_sparse_blocks, sparse_block_kv)


def _new_metadata(call: str, indices: torch.Tensor, qk_dtype: object) -> torch.Tensor:
    import torch

    check_torch_tensor(call, "sparse_kv_block_indices", indices)
    if not isinstance(qk_dtype, torch.dtype):
        raise wrong_type(call, "qk_dtype", qk_dtype, "a PyTorch dtype")
    if qk_dtype not in (torch.float8_e4m3fn, torch.int8):
        raise RuntimeError(f"{call}: qk_dtype is {qk_dtype}, but must be torch.float8_e4m3fn, or torch.int8 for FP4.")
    # The library names a bad argument before it looks at the output.
    size = _metadata_bytes(indices) if indices.ndim == 2 else 0
    return indices.new_empty(size if size < 2**31 else 0, dtype=torch.uint8)


def _logits(call: str, q: Any, weights: Any, keys: tuple[Any, ...], blocks: int, block_size: int) -> torch.Tensor:
    data, scales = split_queries(call, q)
    check_torch_tensor(call, "q", data)
    # Nothing is allocated for sizes that the metadata cannot have, and which the library will refuse.
    entries = blocks * math.prod(data.shape[:-2])
    is_possible = block_size in (8, 16) and 0 <= _WORD_BYTES * entries <= math.prod(keys[-1].shape)
    logits = _new_logits(call, data, blocks * block_size if is_possible else 0)
    getattr(native, call)(data, scales, weights, logits, *keys, blocks, block_size)
    return logits


def _new_logits(call: str, q: torch.Tensor, columns: int) -> torch.Tensor:
    import torch

    return new_logits(call, q, math.prod(q.shape[:-2]), columns, 0, torch.bfloat16)
