/* The attention indexer. For query i and each key j of its window:
 *
 *   logits[i, j] = scale[j] * sum over h of weights[i, h] * relu(dot(q[i, h], key[j]))
 *
 * q and the keys are E4M3. There are 1 to 128 heads, H, and their size D is a multiple of 16 up to 256. The last stride
 * of q is 1, and its address and other strides are positive multiples of 16. `weights` is [queries, H] in FP32, BF16 or
 * FP16. `logits` is FP32 or BF16 with last stride 1. Windows, lengths and tables are INT32 on the tensors' device, and
 * values out of range are clamped. They and the weights may have any strides. `options` and `context` may be NULL.
 *
 * With the option `q_scales`, q and the keys are FP4: E2M1, two to an INT8, the first in its low half. D is then 32,
 * 64, 96 or 128, and the shapes below have D / 2 in its place. Each head and each key has an INT32 of UE8M0 scales, one
 * for every 32 elements from the lowest byte up. A key's takes the place of its FP32 scale.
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
    /* For FP4 alone: INT32 in the shape of q without its last dimension. */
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

#ifdef __cplusplus
}
#endif

#endif
