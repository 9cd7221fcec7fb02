#include "ops/indexer/sparse.h"

#include <algorithm>

#include "dispatch/indexer.h"
#include "ops/indexer/operands.h"

namespace gemmsmith::ops {
namespace {

using indexer::Queries;

constexpr int kWordBytes = sizeof(int);
constexpr int kMaxBlocks = 1 << 24;  // so that a row's columns, and its bytes of metadata, are well within an int

int checked_block_size(const char* call, std::int64_t block_kv) {
    if (block_kv != 8 && block_kv != 16) {
        refuse(call, "sparse_block_kv is ", block_kv, ", but must be 8 or 16.");
    }
    return static_cast<int>(block_kv);
}

std::int64_t row_bytes(std::int64_t blocks) {
    return kWordBytes * (kFirstEntryWord + blocks);
}

void require_words(const Argument& metadata) {
    if (metadata.tensor().strides[0] != 1 || !indexer::starts_at_multiple(metadata, kWordBytes)) {
        refuse(metadata.call(), "metadata starts at ", metadata.tensor().data, " and has strides ", metadata.strides(),
               ", but must be contiguous, at a multiple of ", kWordBytes, ". Pass a contiguous copy.");
    }
}

Argument checked_indices(const char* call, const SparseBlocks& blocks) {
    const Argument indices(call, "sparse_kv_block_indices", blocks.indices);
    indices.require_rank(2, "[Q, num_max_sparse_blocks]");
    indices.require_dtype({DType::kInt32});
    checked_block_size(call, blocks.block_kv);
    return indices;
}

// The step without its windows and page table, or nothing if there are no queries.
std::optional<SparseResolution> resolution(const Argument& indices, std::int64_t block_kv, const Argument& metadata) {
    const std::int64_t bytes = sparse_metadata_bytes(indices.call(), indices.rows(), indices.columns());
    metadata.require(1, "[bytes]", {DType::kUInt8}, indices);
    metadata.require_shape(Shape{{bytes}, 1}, indices);
    if (bytes == 0) {
        return std::nullopt;
    }
    require_words(metadata);
    metadata.require_writable();
    const Matrix given = Outputs(metadata).input(indices);
    return SparseResolution{.indices = static_cast<const int*>(given.data),
                            .index_query_stride = given.row_stride,
                            .index_block_stride = given.column_stride,
                            .metadata = static_cast<int*>(metadata.tensor().data),
                            .blocks = static_cast<int>(indices.columns()),
                            .block_size = static_cast<int>(block_kv)};
}

void require_mx(const Queries& queries) {
    if (!queries.is_mx()) {
        refuse(queries.q().call(), "q has no scales, but sparse logits take only MXFP8 and MXFP4. Pass (q, q_scales), ",
               "with words of 0x7f7f7f7f if its scales are folded into the weights.");
    }
}

// The problem without its keys, or nothing if it would write nothing. Each query is a request of its own, whose window
// is its live columns.
std::optional<IndexerProblem> sparse_problem(const Queries& queries, const SparseMetadata& sparse, bool has_keys) {
    const char* call = queries.q().call();
    const int blocks = checked_int(call, "num_max_sparse_blocks", sparse.blocks, 0, kMaxBlocks);
    const int block_size = checked_block_size(call, sparse.block_kv);
    const Argument metadata(call, "metadata", sparse.metadata);
    metadata.require(1, "[bytes]", {DType::kUInt8}, queries.q(), "Pass what the metadata call returns.");
    // There may be spare rows, as in a buffer that CUDA graphs of several sizes share.
    if (metadata.columns() % row_bytes(blocks) != 0 || metadata.columns() / row_bytes(blocks) < queries.count()) {
        refuse(call, "metadata has ", metadata.columns(), " bytes, but num_max_sparse_blocks is ", blocks,
               ", which needs ", row_bytes(blocks), " for each of ", queries.count(),
               " queries. Make it from sparse_kv_block_indices of shape [", queries.count(), ", ", blocks, "].");
    }
    const int columns = blocks * block_size;
    std::optional<IndexerProblem> problem = queries.problem(columns, has_keys ? columns : 0);
    if (problem) {
        require_words(metadata);
        const Matrix words{.data = queries.checked_data(metadata),
                           .dtype = DType::kInt32,
                           .row_stride = kFirstEntryWord + blocks,
                           .column_stride = 1};
        problem->windows = {.ends = static_cast<const int*>(words.data) + kLiveColumnsWord,
                            .end_request_stride = words.row_stride,
                            .requests = static_cast<int>(queries.count()),
                            .keys = columns,
                            .longest = columns};
        problem->sparse = {.metadata = words, .block_size = block_size};
    }
    return problem;
}

}  // namespace

std::int64_t sparse_metadata_bytes(const char* call, std::int64_t queries, std::int64_t blocks) {
    checked_int(call, "num_queries", queries, 0);
    checked_int(call, "num_max_sparse_blocks", blocks, 0, kMaxBlocks);
    const std::int64_t bytes = queries * row_bytes(blocks);
    if (bytes > kMaxExtent) {
        refuse(call, queries, " queries of ", blocks, " blocks need ", bytes, " bytes of metadata, but the most is ",
               kMaxExtent, ". Split the call into smaller ones.");
    }
    return bytes;
}

void sparse_metadata(const char* call, const SparseBlocks& blocks, const SparseWindows& windows,
                     const CallContext& context) {
    const Argument indices = checked_indices(call, blocks);
    const Argument starts(call, "cu_seq_len_k_start", windows.starts);
    const Argument ends(call, "cu_seq_len_k_end", windows.ends);
    const Argument metadata(call, "metadata", blocks.metadata);
    indexer::require_one_for_each(starts, DType::kInt32, "[Q]", indices.rows(), indices);
    indexer::require_one_for_each(ends, DType::kInt32, "[Q]", indices.rows(), indices);
    const int keys = checked_int(call, "num_kv_tokens", windows.num_kv_tokens, 0);

    std::optional<SparseResolution> step = resolution(indices, blocks.block_kv, metadata);
    if (!step) {
        return;
    }
    step->windows = {.starts = static_cast<const int*>(Outputs(metadata).input(starts).data),
                     .ends = static_cast<const int*>(Outputs(metadata).input(ends).data),
                     .start_stride = indexer::stride_of(starts, 0),
                     .end_token_stride = indexer::stride_of(ends, 0),
                     .tokens = static_cast<int>(indices.rows()),
                     .keys = keys,
                     .longest = keys};
    step->unaligned = windows.use_unaligned_ks;
    dispatch::run(SparseMetadataProblem{call, blocks.indices.device, *step}, context);
}

void sparse_metadata(const char* call, const SparseBlocks& blocks, const SparseContexts& contexts,
                     const CallContext& context) {
    const Argument indices = checked_indices(call, blocks);
    const Argument lengths(call, "context_lens", contexts.context_lens);
    const Argument table(call, "block_table", contexts.block_table);
    const Argument metadata(call, "metadata", blocks.metadata);
    indexer::require_one_for_each(lengths, DType::kInt32, "[Q]", indices.rows(), indices);
    table.require(2, "[Q, max_pages]", {DType::kInt32}, indices);
    table.require_shape(Shape{{indices.rows(), table.columns()}, 2}, indices, "Repeat a request's row for each query.");
    if (contexts.indices) {
        indexer::require_one_for_each(Argument(call, "indices", *contexts.indices), DType::kInt32, "[Q]",
                                      indices.rows(), indices);
    }
    const int page_size = checked_int(call, "page_kv", contexts.page_kv, 1);
    if (page_size % blocks.block_kv != 0) {
        refuse(call, "page_kv is ", page_size, ", but must be a multiple of sparse_block_kv, which is ",
               blocks.block_kv, ". Use pages of whole blocks.");
    }

    std::optional<SparseResolution> step = resolution(indices, blocks.block_kv, metadata);
    if (!step) {
        return;
    }
    const auto keys = static_cast<int>(std::min(table.columns() * page_size, kMaxExtent));
    step->windows = {.ends = static_cast<const int*>(Outputs(metadata).input(lengths).data),
                     .end_request_stride = indexer::stride_of(lengths, 0),
                     .requests = static_cast<int>(indices.rows()),
                     .keys = keys,
                     .longest = keys};
    const Matrix pages = Outputs(metadata).input(table);
    step->table = static_cast<const int*>(pages.data);
    step->table_query_stride = pages.row_stride;
    step->table_entry_stride = pages.column_stride;
    step->page_size = page_size;
    dispatch::run(SparseMetadataProblem{call, blocks.indices.device, *step}, context);
}

void sparse_mqa_logits(const char* call, const IndexerArguments& arguments, const Tensor& kv, const Tensor& kv_scales,
                       const SparseMetadata& sparse, const CallContext& context) {
    const Queries queries(call, arguments, /*paged=*/false);
    const Argument values(call, "kv", kv);
    const Argument scales(call, "kv's scale tensor", kv_scales);
    require_mx(queries);
    indexer::require_keys_fit(values, scales, queries);
    if (std::optional<IndexerProblem> problem = sparse_problem(queries, sparse, values.rows() > 0)) {
        problem->keys = indexer::checked_keys(values, scales, queries);
        dispatch::run(*problem, context);
    }
}

void paged_sparse_mqa_logits(const char* call, const IndexerArguments& arguments, const Tensor& kv_cache,
                             const SparseMetadata& sparse, const CallContext& context) {
    const Queries queries(call, arguments, /*paged=*/true);
    const Argument cache(call, "kv_cache", kv_cache);
    require_mx(queries);
    indexer::require_cache_fits(cache, queries);
    if (kv_cache.shape[1] % checked_block_size(call, sparse.block_kv) != 0) {
        refuse(call, "kv_cache has shape ", cache.shape(), ", but the keys of a page must be a multiple of ",
               "sparse_block_kv, which is ", sparse.block_kv, ". Use pages of whole blocks.");
    }
    if (std::optional<IndexerProblem> problem = sparse_problem(queries, sparse, kv_cache.shape[0] > 0)) {
        problem->keys = indexer::checked_pages(cache, queries);
        dispatch::run(*problem, context);
    }
}

}  // namespace gemmsmith::ops
