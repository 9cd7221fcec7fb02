/* The attention indexer. For query i and each key j of its window:
 *
 *   logits[i, j] = scale[j] * sum over h of weights[i, h] * relu(dot(q[i, h], key[j]))
 *
 * q and the keys are E4M3. There are 1 to 128 heads, H, and their size D is a multiple of 16 up to 256. The last stride
 * of q is 1, and its address and other strides are positive multiples of 16. `weights` is [queries, H] in FP32, BF16 or
 * FP16. `logits` is FP32 or BF16 with last stride 1. Windows, lengths and tables are INT32 on the tensors' device, and
 * values out of range are clamped. They and the weights may have any strides. `options` and `context` may be NULL.
 *
 * With the option `q_scales`, q and the keys are MXFP8 or MXFP4, and D is 32, 64, 96 or 128. Each head and each key has
 * an INT32 of UE8M0 scales, one for every 32 elements from the lowest byte up. A key's takes the place of its FP32
 * scale. MXFP4 is E2M1, two to an INT8, the first in its low half, and the shapes below then have D / 2 in place of D.
 */
#ifndef GEMMSMITH_INDEXER_H
#define GEMMSMITH_INDEXER_H

#include "gemmsmith/gemmsmith.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A call refuses an option that it does not take. */
typedef struct gemmsmith_mqa_logits_options {
    size_t size;
    int64_t clean_logits; /* not 0: entries outside the windows get -inf. Otherwise they are left alone */
    int64_t max_seqlen_k; /* for the unpaged call without clean_logits. If positive, windows start at column 0 */
    /* For the paged call: INT32 [B], a hint that neighbouring requests read the same pages. */
    const gemmsmith_tensor* indices;
    /* For MXFP8 and MXFP4: INT32 in the shape of q without its last dimension. */
    const gemmsmith_tensor* q_scales;
} gemmsmith_mqa_logits_options;

/* Query i sees the keys from cu_seq_len_k_start[i] up to cu_seq_len_k_end[i]. The strides of kv are as those of q.
 *
 *   q       [Q, H, D]    cu_seq_len_k_*  [Q]
 *   kv      [L, D]       kv_scales       FP32 [L]
 *   logits  [Q, L], or [Q, max_seqlen_k] */
GEMMSMITH_API gemmsmith_status
gemmsmith_fp8_mqa_logits(const gemmsmith_tensor* q, const gemmsmith_tensor* kv, const gemmsmith_tensor* kv_scales,
                         const gemmsmith_tensor* weights, const gemmsmith_tensor* cu_seq_len_k_start,
                         const gemmsmith_tensor* cu_seq_len_k_end, const gemmsmith_tensor* logits,
                         const gemmsmith_mqa_logits_options* options, const gemmsmith_context* context);

/* Key j of request b is slot j % block_kv of page block_table[b, j / block_kv].
 *
 *   q             [B, next_n, H, D], whose first two dimensions flatten into one
 *   kv_cache      UINT8 [pages, block_kv, 1, D + 4]
 *   context_lens  [B, next_n], the keys that each token sees; or [B], the keys that each request's last token sees,
 *                 and then each token before it sees one fewer
 *   block_table   [B, max_pages]
 *   logits        [B * next_n, max_context_len]
 *
 * A page is contiguous, and holds all its keys and then their FP32 scales. The cache's address and its first stride are
 * multiples of 4. */
GEMMSMITH_API gemmsmith_status gemmsmith_fp8_paged_mqa_logits(
    const gemmsmith_tensor* q, const gemmsmith_tensor* kv_cache, const gemmsmith_tensor* weights,
    const gemmsmith_tensor* context_lens, const gemmsmith_tensor* block_table, const gemmsmith_tensor* logits,
    const gemmsmith_mqa_logits_options* options, const gemmsmith_context* context);

/* Sparse logits score only chosen blocks of B = sparse_block_kv keys, which is 8 or 16. A metadata call resolves the
 * choice into `metadata`, a contiguous UINT8 vector at a multiple of 4 bytes, which has this many elements. */
GEMMSMITH_API gemmsmith_status gemmsmith_get_sparse_mqa_logits_metadata_size(int64_t num_queries,
                                                                             int64_t num_max_sparse_blocks,
                                                                             int64_t* bytes);

/* sparse_kv_block_indices is INT32 [Q, num_max_sparse_blocks]. Of row i, the first ceil(length / B) entries are live,
 * where the length is that of the window, cut off at num_kv_tokens. Entry v names the keys from v * B, and each start
 * is a multiple of B. If use_unaligned_ks is not 0, starts are free, and v names those from v * B + start % B. */
GEMMSMITH_API gemmsmith_status gemmsmith_get_sparse_mqa_logits_metadata(
    const gemmsmith_tensor* cu_seq_len_k_start, const gemmsmith_tensor* cu_seq_len_k_end, int64_t num_kv_tokens,
    const gemmsmith_tensor* sparse_kv_block_indices, int64_t sparse_block_kv, int64_t use_unaligned_ks,
    const gemmsmith_tensor* metadata, const gemmsmith_context* context);

/* context_lens is [Q] and block_table [Q, max_pages]. Entry v names the keys from v * B of the query's own context.
 * page_kv, the keys of a page, is a multiple of B. */
GEMMSMITH_API gemmsmith_status gemmsmith_get_paged_sparse_mqa_logits_metadata(
    const gemmsmith_tensor* context_lens, const gemmsmith_tensor* block_table, int64_t page_kv,
    const gemmsmith_tensor* sparse_kv_block_indices, int64_t sparse_block_kv, const gemmsmith_tensor* metadata,
    const gemmsmith_context* context);

/* The operands are MXFP8 or MXFP4, in the shapes above. `logits` is [Q, num_max_sparse_blocks * B], and column
 * s * B + t is key t of entry s. Columns of entries that are not live are left alone, and those of keys past a window's
 * end are unspecified. */
GEMMSMITH_API gemmsmith_status gemmsmith_fp8_fp4_sparse_mqa_logits(
    const gemmsmith_tensor* q, const gemmsmith_tensor* q_scales, const gemmsmith_tensor* kv,
    const gemmsmith_tensor* kv_scales, const gemmsmith_tensor* weights, const gemmsmith_tensor* metadata,
    int64_t num_max_sparse_blocks, int64_t sparse_block_kv, const gemmsmith_tensor* logits,
    const gemmsmith_context* context);

/* The same for q [Q, 1, H, D] and pages. */
GEMMSMITH_API gemmsmith_status gemmsmith_fp8_fp4_paged_sparse_mqa_logits(
    const gemmsmith_tensor* q, const gemmsmith_tensor* q_scales, const gemmsmith_tensor* kv_cache,
    const gemmsmith_tensor* weights, const gemmsmith_tensor* metadata, int64_t num_max_sparse_blocks,
    int64_t sparse_block_kv, const gemmsmith_tensor* logits, const gemmsmith_context* context);

#ifdef __cplusplus
}
#endif

#endif
