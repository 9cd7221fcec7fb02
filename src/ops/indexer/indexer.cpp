#include "ops/indexer/indexer.h"

#include <algorithm>

#include "dispatch/indexer.h"
#include "ops/indexer/operands.h"

namespace gemmsmith::ops {
namespace {

using indexer::Queries;
using indexer::require_one_for_each;
using indexer::stride_of;

void require_lengths(const Argument& lengths) {
    lengths.require_rank(lengths.rank() == 1 ? 1 : 2, "[B, next_n], or 1-D: [B]");
    lengths.require_dtype({DType::kInt32});
}

void require_indices(const std::optional<Tensor>& indices, const Argument& lengths) {
    if (indices) {
        require_one_for_each(Argument(lengths.call(), "indices", *indices), DType::kInt32, "[B]",
                             lengths.tensor().shape[0], lengths);
    }
}

void require_requests_fit(const Argument& lengths, const Argument& table, const Queries& queries) {
    require_lengths(lengths);
    lengths.require_device_of(queries.q());
    const Tensor& given = lengths.tensor();
    if (given.shape[0] != queries.requests() || (given.rank == 2 && given.shape[1] != queries.tokens())) {
        refuse(lengths.call(), "context_lens has shape ", lengths.shape(), ", but q is ", queries.q().shape(),
               ", which needs [", queries.requests(), ", ", queries.tokens(), "] or [", queries.requests(),
               "]. Pass one length for each token, or for each request.");
    }
    table.require(2, "[B, max_pages]", {DType::kInt32}, queries.q());
    if (table.rows() != queries.requests()) {
        refuse(table.call(), "block_table has shape ", table.shape(), ", but q is ", queries.q().shape(),
               ". Pass one row for each of the ", queries.requests(), " requests.");
    }
}

// The metadata is never read. This only catches arguments in the wrong order.
void require_metadata(const Argument& metadata, const Argument& q) {
    metadata.require(2, "[num_sms + 1, 2]", {DType::kInt32}, q, "Pass what get_paged_mqa_logits_metadata returns.");
    if (metadata.columns() != 2) {
        refuse(metadata.call(), "schedule_meta has shape ", metadata.shape(),
               ", but must be [num_sms + 1, 2]. Pass what get_paged_mqa_logits_metadata returns.");
    }
}

}  // namespace

void mqa_logits(const char* call, const IndexerArguments& arguments, const UnpagedKeys& keys,
                const CallContext& context) {
    const Queries queries(call, arguments, /*paged=*/false);
    const Argument kv(call, "kv", keys.kv);
    const Argument scales(call, "kv's scale tensor", keys.kv_scales);
    const Argument starts(call, "cu_seq_len_k_start", keys.starts);
    const Argument ends(call, "cu_seq_len_k_end", keys.ends);
    require_keys_fit(kv, scales, queries);
    require_one_for_each(starts, DType::kInt32, "[Q]", queries.count(), queries.q());
    require_one_for_each(ends, DType::kInt32, "[Q]", queries.count(), queries.q());
    checked_int(call, "max_seqlen_k", keys.max_seqlen_k, 0);
    const bool compressed = keys.max_seqlen_k > 0;
    if (compressed && arguments.clean_logits) {
        refuse(call, "max_seqlen_k is ", keys.max_seqlen_k,
               ", but clean_logits is on, and compressed logits are never cleaned. Turn clean_logits off.");
    }

    std::optional<IndexerProblem> problem = queries.problem(compressed ? keys.max_seqlen_k : kv.rows(), kv.rows());
    if (!problem) {
        return;
    }
    problem->compressed = compressed;
    problem->windows.starts = static_cast<const int*>(queries.checked_data(starts));
    problem->windows.ends = static_cast<const int*>(queries.checked_data(ends));
    problem->windows.start_stride = stride_of(starts, 0);
    problem->windows.end_token_stride = stride_of(ends, 0);
    problem->keys = kv.rows() > 0 ? checked_keys(kv, scales, queries) : FlatKeys{};
    dispatch::run(*problem, context);
}

void mqa_logits(const char* call, const IndexerArguments& arguments, const PagedKeys& keys,
                const CallContext& context) {
    const Queries queries(call, arguments, /*paged=*/true);
    const Argument cache(call, "kv_cache", keys.kv_cache);
    const Argument lengths(call, "context_lens", keys.context_lens);
    const Argument table(call, "block_table", keys.block_table);
    require_cache_fits(cache, queries);
    require_requests_fit(lengths, table, queries);
    if (keys.schedule_meta) {
        require_metadata(Argument(call, "schedule_meta", *keys.schedule_meta), queries.q());
    }
    checked_int(call, "max_context_len", keys.max_context_len, 0);
    require_indices(keys.indices, lengths);

    const std::int64_t covered = keys.kv_cache.shape[0] > 0 ? table.columns() * keys.kv_cache.shape[1] : 0;
    std::optional<IndexerProblem> problem =
        queries.problem(keys.max_context_len, std::min(covered, keys.max_context_len));
    if (!problem) {
        return;
    }
    problem->windows.ends = static_cast<const int*>(queries.checked_data(lengths));
    problem->windows.end_request_stride = stride_of(lengths, 0);
    problem->windows.end_token_stride = stride_of(lengths, 1);
    problem->windows.causal = keys.context_lens.rank == 1;
    Pages pages;
    if (covered > 0) {
        queries.checked_data(table);
        pages = checked_pages(cache, queries);
        pages.table = table.matrix();
    }
    pages.are_shared = keys.indices.has_value();
    problem->keys = pages;
    dispatch::run(*problem, context);
}

void check_metadata_arguments(const char* call, const Tensor& context_lens, std::int64_t block_kv, std::int64_t num_sms,
                              const std::optional<Tensor>& indices) {
    const Argument lengths(call, "context_lens", context_lens);
    require_lengths(lengths);
    checked_int(call, "block_kv", block_kv, 1);
    checked_int(call, "num_sms", num_sms, 1);
    require_indices(indices, lengths);
}

}  // namespace gemmsmith::ops
