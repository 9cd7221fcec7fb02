// The calls of sparse logits, as their callers spell them. `call` is the public name, for messages.
#pragma once

#include "ops/indexer/indexer.h"

namespace gemmsmith::ops {

// What both metadata calls have.
struct SparseBlocks {
    Tensor indices;
    std::int64_t block_kv = 0;
    Tensor metadata;  // the output
};

struct SparseWindows {
    Tensor starts;
    Tensor ends;
    std::int64_t num_kv_tokens = 0;
    bool use_unaligned_ks = false;
};

struct SparseContexts {
    Tensor context_lens;
    Tensor block_table;
    std::optional<Tensor> indices;
    std::int64_t page_kv = 0;
};

// What both logits calls have, beside IndexerArguments.
struct SparseMetadata {
    Tensor metadata;
    std::int64_t blocks = 0;
    std::int64_t block_kv = 0;
};

std::int64_t sparse_metadata_bytes(const char* call, std::int64_t queries, std::int64_t blocks);

// All four check every input before their output, so a binding that could not size that may pass any tensor for it.
void sparse_metadata(const char* call, const SparseBlocks& blocks, const SparseWindows& windows,
                     const CallContext& context);
void sparse_metadata(const char* call, const SparseBlocks& blocks, const SparseContexts& contexts,
                     const CallContext& context);
void sparse_mqa_logits(const char* call, const IndexerArguments& arguments, const Tensor& kv, const Tensor& kv_scales,
                       const SparseMetadata& sparse, const CallContext& context);
void paged_sparse_mqa_logits(const char* call, const IndexerArguments& arguments, const Tensor& kv_cache,
                             const SparseMetadata& sparse, const CallContext& context);

}  // namespace gemmsmith::ops
