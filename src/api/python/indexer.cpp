#include "ops/indexer/indexer.h"

#include <cstdint>

#include "api/python/export.h"
#include "api/python/framework.h"
#include "api/python/tensor.h"
#include "ops/indexer/sparse.h"

namespace gemmsmith::python {
namespace {

constexpr char kFp8Unpaged[] = "fp8_mqa_logits";
constexpr char kFp8Fp4Unpaged[] = "fp8_fp4_mqa_logits";
constexpr char kFp8Paged[] = "fp8_paged_mqa_logits";
constexpr char kFp8Fp4Paged[] = "fp8_fp4_paged_mqa_logits";

// What the logits calls have. Their exports start with these arguments, in this order.
ops::IndexerArguments to_arguments(const char* call, DLTensor* q, const OptionalTensor& q_scales, DLTensor* weights,
                                   DLTensor* logits, bool clean_logits) {
    return {.q = to_tensor(q, call, "q"),
            .q_scales = to_tensor(q_scales, call, "q's scales"),
            .weights = to_tensor(weights, call, "weights"),
            .logits = to_tensor(logits, call, "logits"),
            .clean_logits = clean_logits};
}

template <const char* kCall>
void unpaged(DLTensor* q, const OptionalTensor& q_scales, DLTensor* weights, DLTensor* logits, bool clean_logits,
             DLTensor* kv, DLTensor* kv_scales, DLTensor* starts, DLTensor* ends, std::int64_t max_seqlen_k) {
    const ops::IndexerArguments arguments = to_arguments(kCall, q, q_scales, weights, logits, clean_logits);
    const ops::UnpagedKeys keys{.kv = to_tensor(kv, kCall, "kv"),
                                .kv_scales = to_tensor(kv_scales, kCall, "kv's scales"),
                                .starts = to_tensor(starts, kCall, "cu_seq_len_k_start"),
                                .ends = to_tensor(ends, kCall, "cu_seq_len_k_end"),
                                .max_seqlen_k = max_seqlen_k};
    ops::mqa_logits(kCall, arguments, keys, Framework(arguments.q.device).context());
}

template <const char* kCall>
void paged(DLTensor* q, const OptionalTensor& q_scales, DLTensor* weights, DLTensor* logits, bool clean_logits,
           DLTensor* kv_cache, DLTensor* context_lens, DLTensor* block_table, const OptionalTensor& schedule_meta,
           std::int64_t max_context_len, const OptionalTensor& indices) {
    const ops::IndexerArguments arguments = to_arguments(kCall, q, q_scales, weights, logits, clean_logits);
    const ops::PagedKeys keys{.kv_cache = to_tensor(kv_cache, kCall, "kv_cache"),
                              .context_lens = to_tensor(context_lens, kCall, "context_lens"),
                              .block_table = to_tensor(block_table, kCall, "block_table"),
                              .schedule_meta = to_tensor(schedule_meta, kCall, "schedule_meta"),
                              .max_context_len = max_context_len,
                              .indices = to_tensor(indices, kCall, "indices")};
    ops::mqa_logits(kCall, arguments, keys, Framework(arguments.q.device).context());
}

void check_metadata(DLTensor* context_lens, std::int64_t block_kv, std::int64_t num_sms,
                    const OptionalTensor& indices) {
    const char* call = "get_paged_mqa_logits_metadata";
    ops::check_metadata_arguments(call, to_tensor(context_lens, call, "context_lens"), block_kv, num_sms,
                                  to_tensor(indices, call, "indices"));
}

ops::SparseBlocks to_blocks(const char* call, DLTensor* indices, std::int64_t block_kv, DLTensor* metadata) {
    return {to_tensor(indices, call, "sparse_kv_block_indices"), block_kv, to_tensor(metadata, call, "metadata")};
}

void sparse_metadata(DLTensor* block_indices, std::int64_t block_kv, DLTensor* metadata, DLTensor* starts,
                     DLTensor* ends, std::int64_t num_kv_tokens, bool use_unaligned_ks) {
    const char* call = "get_sparse_mqa_logits_metadata";
    const ops::SparseBlocks blocks = to_blocks(call, block_indices, block_kv, metadata);
    const ops::SparseWindows windows{.starts = to_tensor(starts, call, "cu_seq_len_k_start"),
                                     .ends = to_tensor(ends, call, "cu_seq_len_k_end"),
                                     .num_kv_tokens = num_kv_tokens,
                                     .use_unaligned_ks = use_unaligned_ks};
    ops::sparse_metadata(call, blocks, windows, Framework(blocks.indices.device).context());
}

void paged_sparse_metadata(DLTensor* block_indices, std::int64_t block_kv, DLTensor* metadata, DLTensor* context_lens,
                           DLTensor* block_table, const OptionalTensor& indices, std::int64_t page_kv) {
    const char* call = "get_paged_sparse_mqa_logits_metadata";
    const ops::SparseBlocks blocks = to_blocks(call, block_indices, block_kv, metadata);
    const ops::SparseContexts contexts{.context_lens = to_tensor(context_lens, call, "context_lens"),
                                       .block_table = to_tensor(block_table, call, "block_table"),
                                       .indices = to_tensor(indices, call, "indices"),
                                       .page_kv = page_kv};
    ops::sparse_metadata(call, blocks, contexts, Framework(blocks.indices.device).context());
}

void sparse(DLTensor* q, const OptionalTensor& q_scales, DLTensor* weights, DLTensor* logits, DLTensor* kv,
            DLTensor* kv_scales, DLTensor* metadata, std::int64_t blocks, std::int64_t block_kv) {
    const char* call = "fp8_fp4_sparse_mqa_logits";
    const ops::IndexerArguments arguments = to_arguments(call, q, q_scales, weights, logits, false);
    ops::sparse_mqa_logits(call, arguments, to_tensor(kv, call, "kv"), to_tensor(kv_scales, call, "kv's scales"),
                           {to_tensor(metadata, call, "metadata"), blocks, block_kv},
                           Framework(arguments.q.device).context());
}

void paged_sparse(DLTensor* q, const OptionalTensor& q_scales, DLTensor* weights, DLTensor* logits, DLTensor* kv_cache,
                  DLTensor* metadata, std::int64_t blocks, std::int64_t block_kv) {
    const char* call = "fp8_fp4_paged_sparse_mqa_logits";
    const ops::IndexerArguments arguments = to_arguments(call, q, q_scales, weights, logits, false);
    ops::paged_sparse_mqa_logits(call, arguments, to_tensor(kv_cache, call, "kv_cache"),
                                 {to_tensor(metadata, call, "metadata"), blocks, block_kv},
                                 Framework(arguments.q.device).context());
}

}  // namespace

GEMMSMITH_EXPORT(fp8_mqa_logits, unpaged<kFp8Unpaged>)
GEMMSMITH_EXPORT(fp8_fp4_mqa_logits, unpaged<kFp8Fp4Unpaged>)
GEMMSMITH_EXPORT(fp8_paged_mqa_logits, paged<kFp8Paged>)
GEMMSMITH_EXPORT(fp8_fp4_paged_mqa_logits, paged<kFp8Fp4Paged>)
GEMMSMITH_EXPORT(check_paged_mqa_logits_metadata, check_metadata)
GEMMSMITH_EXPORT(get_sparse_mqa_logits_metadata, sparse_metadata)
GEMMSMITH_EXPORT(get_paged_sparse_mqa_logits_metadata, paged_sparse_metadata)
GEMMSMITH_EXPORT(fp8_fp4_sparse_mqa_logits, sparse)
GEMMSMITH_EXPORT(fp8_fp4_paged_sparse_mqa_logits, paged_sparse)

}  // namespace gemmsmith::python
