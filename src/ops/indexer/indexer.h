// The attention indexer's calls, as their callers spell them. `call` is the public name, for messages.
#pragma once

#include <cstdint>
#include <optional>

#include "core/call_context.h"
#include "core/problems/indexer.h"
#include "core/tensor.h"

namespace gemmsmith::ops {

// What the unpaged and the paged call share.
struct IndexerArguments {
    Tensor q;
    std::optional<Tensor> q_scales;  // only MXFP8 and MXFP4 queries have them
    Tensor weights;
    Tensor logits;
    bool clean_logits = false;
};

struct UnpagedKeys {
    Tensor kv;
    Tensor kv_scales;
    Tensor starts;
    Tensor ends;
    std::int64_t max_seqlen_k = 0;
};

struct PagedKeys {
    Tensor kv_cache;
    Tensor context_lens;
    Tensor block_table;
    std::optional<Tensor> schedule_meta;
    std::int64_t max_context_len = 0;
    std::optional<Tensor> indices;
};

// Both check every input before `logits`, so a binding that could not size the logits may pass any tensor for them.
void mqa_logits(const char* call, const IndexerArguments& arguments, const UnpagedKeys& keys,
                const CallContext& context);
void mqa_logits(const char* call, const IndexerArguments& arguments, const PagedKeys& keys, const CallContext& context);

// The kernel balances its own work from the lengths, so the metadata call has only its arguments to check.
void check_metadata_arguments(const char* call, const Tensor& context_lens, std::int64_t block_kv, std::int64_t num_sms,
                              const std::optional<Tensor>& indices);

}  // namespace gemmsmith::ops
