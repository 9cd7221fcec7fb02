#include "gemmsmith/indexer.h"

#include "api/c/convert.h"
#include "api/c/status.h"
#include "ops/args/argument.h"
#include "ops/indexer/indexer.h"
#include "ops/indexer/sparse.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

namespace {

ops::IndexerArguments to_indexer_arguments(const char* call, const gemmsmith_tensor* q, const gemmsmith_tensor* weights,
                                           const gemmsmith_tensor* logits,
                                           const gemmsmith_mqa_logits_options& options) {
    return {.q = to_tensor(call, "q", q),
            .q_scales = to_optional_tensor(call, "q_scales", options.q_scales),
            .weights = to_tensor(call, "weights", weights),
            .logits = to_tensor(call, "logits", logits),
            .clean_logits = options.clean_logits != 0};
}

ops::SparseBlocks to_blocks(const char* call, const gemmsmith_tensor* indices, int64_t block_kv,
                            const gemmsmith_tensor* metadata) {
    return {to_tensor(call, "sparse_kv_block_indices", indices), block_kv, to_tensor(call, "metadata", metadata)};
}

}  // namespace

gemmsmith_status gemmsmith_fp8_mqa_logits(const gemmsmith_tensor* q, const gemmsmith_tensor* kv,
                                          const gemmsmith_tensor* kv_scales, const gemmsmith_tensor* weights,
                                          const gemmsmith_tensor* cu_seq_len_k_start,
                                          const gemmsmith_tensor* cu_seq_len_k_end, const gemmsmith_tensor* logits,
                                          const gemmsmith_mqa_logits_options* options,
                                          const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = "fp8_mqa_logits";
        const gemmsmith_mqa_logits_options given = read_tagged(call, "options", options);
        ops::require_absent(call, "indices", given.indices != nullptr);
        const ops::IndexerArguments arguments = to_indexer_arguments(call, q, weights, logits, given);
        const ops::UnpagedKeys keys{.kv = to_tensor(call, "kv", kv),
                                    .kv_scales = to_tensor(call, "kv_scales", kv_scales),
                                    .starts = to_tensor(call, "cu_seq_len_k_start", cu_seq_len_k_start),
                                    .ends = to_tensor(call, "cu_seq_len_k_end", cu_seq_len_k_end),
                                    .max_seqlen_k = given.max_seqlen_k};
        ops::mqa_logits(call, arguments, keys, to_context(call, context));
    });
}

gemmsmith_status gemmsmith_fp8_paged_mqa_logits(const gemmsmith_tensor* q, const gemmsmith_tensor* kv_cache,
                                                const gemmsmith_tensor* weights, const gemmsmith_tensor* context_lens,
                                                const gemmsmith_tensor* block_table, const gemmsmith_tensor* logits,
                                                const gemmsmith_mqa_logits_options* options,
                                                const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = "fp8_paged_mqa_logits";
        const gemmsmith_mqa_logits_options given = read_tagged(call, "options", options);
        ops::require_absent(call, "max_seqlen_k", given.max_seqlen_k != 0);
        const ops::IndexerArguments arguments = to_indexer_arguments(call, q, weights, logits, given);
        const ops::PagedKeys keys{.kv_cache = to_tensor(call, "kv_cache", kv_cache),
                                  .context_lens = to_tensor(call, "context_lens", context_lens),
                                  .block_table = to_tensor(call, "block_table", block_table),
                                  .max_context_len = arguments.logits.shape[1],
                                  .indices = to_optional_tensor(call, "indices", given.indices)};
        ops::mqa_logits(call, arguments, keys, to_context(call, context));
    });
}

gemmsmith_status gemmsmith_get_sparse_mqa_logits_metadata_size(int64_t num_queries, int64_t num_max_sparse_blocks,
                                                               int64_t* bytes) {
    return guarded([&] {
        const char* call = "get_sparse_mqa_logits_metadata_size";
        required(call, "bytes", bytes) = ops::sparse_metadata_bytes(call, num_queries, num_max_sparse_blocks);
    });
}

gemmsmith_status gemmsmith_get_sparse_mqa_logits_metadata(
    const gemmsmith_tensor* cu_seq_len_k_start, const gemmsmith_tensor* cu_seq_len_k_end, int64_t num_kv_tokens,
    const gemmsmith_tensor* sparse_kv_block_indices, int64_t sparse_block_kv, int64_t use_unaligned_ks,
    const gemmsmith_tensor* metadata, const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = "get_sparse_mqa_logits_metadata";
        const ops::SparseWindows windows{.starts = to_tensor(call, "cu_seq_len_k_start", cu_seq_len_k_start),
                                         .ends = to_tensor(call, "cu_seq_len_k_end", cu_seq_len_k_end),
                                         .num_kv_tokens = num_kv_tokens,
                                         .use_unaligned_ks = use_unaligned_ks != 0};
        ops::sparse_metadata(call, to_blocks(call, sparse_kv_block_indices, sparse_block_kv, metadata), windows,
                             to_context(call, context));
    });
}

gemmsmith_status gemmsmith_get_paged_sparse_mqa_logits_metadata(const gemmsmith_tensor* context_lens,
                                                                const gemmsmith_tensor* block_table, int64_t page_kv,
                                                                const gemmsmith_tensor* sparse_kv_block_indices,
                                                                int64_t sparse_block_kv,
                                                                const gemmsmith_tensor* metadata,
                                                                const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = "get_paged_sparse_mqa_logits_metadata";
        const ops::SparseContexts contexts{.context_lens = to_tensor(call, "context_lens", context_lens),
                                           .block_table = to_tensor(call, "block_table", block_table),
                                           .page_kv = page_kv};
        ops::sparse_metadata(call, to_blocks(call, sparse_kv_block_indices, sparse_block_kv, metadata), contexts,
                             to_context(call, context));
    });
}

gemmsmith_status gemmsmith_fp8_fp4_sparse_mqa_logits(const gemmsmith_tensor* q, const gemmsmith_tensor* q_scales,
                                                     const gemmsmith_tensor* kv, const gemmsmith_tensor* kv_scales,
                                                     const gemmsmith_tensor* weights, const gemmsmith_tensor* metadata,
                                                     int64_t num_max_sparse_blocks, int64_t sparse_block_kv,
                                                     const gemmsmith_tensor* logits, const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = "fp8_fp4_sparse_mqa_logits";
        const ops::IndexerArguments arguments = to_indexer_arguments(call, q, weights, logits, {.q_scales = q_scales});
        const ops::SparseMetadata sparse{to_tensor(call, "metadata", metadata), num_max_sparse_blocks, sparse_block_kv};
        ops::sparse_mqa_logits(call, arguments, to_tensor(call, "kv", kv), to_tensor(call, "kv_scales", kv_scales),
                               sparse, to_context(call, context));
    });
}

gemmsmith_status gemmsmith_fp8_fp4_paged_sparse_mqa_logits(
    const gemmsmith_tensor* q, const gemmsmith_tensor* q_scales, const gemmsmith_tensor* kv_cache,
    const gemmsmith_tensor* weights, const gemmsmith_tensor* metadata, int64_t num_max_sparse_blocks,
    int64_t sparse_block_kv, const gemmsmith_tensor* logits, const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = "fp8_fp4_paged_sparse_mqa_logits";
        const ops::IndexerArguments arguments = to_indexer_arguments(call, q, weights, logits, {.q_scales = q_scales});
        const ops::SparseMetadata sparse{to_tensor(call, "metadata", metadata), num_max_sparse_blocks, sparse_block_kv};
        ops::paged_sparse_mqa_logits(call, arguments, to_tensor(call, "kv_cache", kv_cache), sparse,
                                     to_context(call, context));
    });
}
