#include "ops/indexer/indexer.h"

#include <algorithm>

#include "dispatch/indexer.h"
#include "ops/args/argument.h"

namespace gemmsmith::ops {
namespace {

constexpr int kRowAlignment = 16;  // what TMA needs of an address and of a stride
constexpr int kScaleBytes = sizeof(float);

bool starts_at_multiple(const Argument& argument, int bytes) {
    return reinterpret_cast<std::uintptr_t>(argument.tensor().data) % bytes == 0;
}

// TMA reads q and kv, whose elements are bytes.
void require_aligned_rows(const Argument& values) {
    const Tensor& tensor = values.tensor();
    values.require_contiguous_rows();
    if (!starts_at_multiple(values, kRowAlignment)) {
        refuse(values.call(), values.name(), " starts at ", tensor.data,
               ", but needs an address that is a multiple of ", kRowAlignment, ". Pass a contiguous copy.");
    }
    for (int dimension = 0; dimension < tensor.rank - 1; ++dimension) {
        const std::int64_t stride = tensor.strides[dimension];
        if (tensor.shape[dimension] > 1 && (stride == 0 || stride % kRowAlignment != 0)) {
            refuse(values.call(), values.name(), " has strides ", values.strides(),
                   ", but all except the last must be positive multiples of ", kRowAlignment,
                   ". Pass a contiguous copy.");
        }
    }
}

// A vector with one entry for each of `size` things: [size], or [size, 1].
void require_one_for_each(const Argument& vector, DType dtype, const char* form, std::int64_t size,
                          const Argument& source) {
    const Tensor& tensor = vector.tensor();
    vector.require(tensor.rank == 2 && tensor.shape[1] == 1 ? 2 : 1, form, {dtype}, source);
    if (tensor.shape[0] != size) {
        refuse(vector.call(), vector.name(), " has shape ", vector.shape(), ", but must be ", form, ", and ",
               source.name(), " is ", source.shape(), ". Pass ", size, " entries.");
    }
}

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

// 0 for a dimension of size 1, whose stride may be anything and could overflow a multiplication.
std::int64_t stride_of(const Argument& argument, int dimension) {
    const Tensor& tensor = argument.tensor();
    return dimension < tensor.rank && tensor.shape[dimension] > 1 ? tensor.strides[dimension] : 0;
}

// The stride from one query to the next, of a tensor that starts with [B, next_n], or else with [Q].
std::int64_t query_stride(const Argument& argument, bool paged, std::int64_t if_alone) {
    const Tensor& tensor = argument.tensor();
    if (!paged || tensor.shape[1] == 1) {
        return tensor.shape[0] > 1 ? tensor.strides[0] : if_alone;
    }
    if (tensor.shape[0] > 1 && tensor.strides[0] != tensor.shape[1] * tensor.strides[1]) {
        refuse(argument.call(), argument.name(), " has shape ", argument.shape(), " and strides ", argument.strides(),
               ", but its first two dimensions must flatten into one. Pass a contiguous copy.");
    }
    return tensor.strides[1];
}

// The queries, their weights and the logits, which both calls have.
class Queries {
public:
    Queries(const char* call, const IndexerArguments& arguments, bool paged)
        : q_(call, "q", arguments.q),
          weights_(call, "weights", arguments.weights),
          logits_(call, "logits", arguments.logits),
          paged_(paged),
          cleans_(arguments.clean_logits) {
        q_.require_rank(paged ? 4 : 3, paged ? "[B, next_n, H, D]" : "[Q, H, D]");
        q_.require_dtype({DType::kE4M3, DType::kInt8}, "Quantise it first: to FP8, or to FP4 in int8.");
        if (arguments.q_scales) {
            scales_.emplace(call, "q's scale tensor", *arguments.q_scales);
        }
        require_scales_fit();
        require_supported_sizes();
        weights_.require(2, "[queries, H]", {DType::kFP32, DType::kBF16, DType::kFP16}, q_);
        weights_.require_shape(Shape{{count(), heads()}, 2}, q_, "Pass one weight for each head of each query.");
    }

    [[nodiscard]] const Argument& q() const { return q_; }
    [[nodiscard]] std::int64_t requests() const { return paged_ ? size_from_end(4) : 1; }
    [[nodiscard]] std::int64_t tokens() const { return size_from_end(3); }
    [[nodiscard]] std::int64_t count() const { return requests() * tokens(); }
    [[nodiscard]] std::int64_t head_bytes() const { return size_from_end(1); }
    [[nodiscard]] bool is_fp4() const { return q_.dtype() == DType::kInt8; }
    [[nodiscard]] DType value_type() const { return is_fp4() ? DType::kE2M1 : DType::kE4M3; }
    [[nodiscard]] DType key_scale_type() const { return is_fp4() ? DType::kInt32 : DType::kFP32; }

    // The problem without its keys and the bounds of its windows, or nothing if it would write nothing.
    [[nodiscard]] std::optional<IndexerProblem> problem(std::int64_t columns, std::int64_t keys) const {
        require_logits_fit(columns);
        if (count() == 0 || columns == 0 || (keys == 0 && !cleans_)) {
            return std::nullopt;
        }
        logits_.require_contiguous_rows();
        logits_.require_writable();
        checked_data(q_);
        checked_data(weights_);
        return IndexerProblem{.call = q_.call(),
                              .device = q_.tensor().device,
                              .heads = static_cast<int>(heads()),
                              .head_size = static_cast<int>(head_size()),
                              .windows = {.requests = static_cast<int>(requests()),
                                          .tokens = static_cast<int>(tokens()),
                                          .keys = static_cast<int>(keys),
                                          .longest = static_cast<int>(std::min(keys, columns))},
                              .queries = flattened(),
                              .query_scales = flattened_scales(),
                              .weights = weights_.matrix(),
                              .logits = logits_.matrix(),
                              .columns = static_cast<int>(columns),
                              .cleans = cleans_};
    }

    // Checks that an input is addressable and apart from the logits, once problem() has returned a problem.
    void* checked_data(const Argument& input) const { return Outputs(logits_).input(input).data; }

private:
    [[nodiscard]] std::int64_t size_from_end(int place) const { return q_.tensor().shape[q_.rank() - place]; }
    [[nodiscard]] std::int64_t heads() const { return size_from_end(2); }
    [[nodiscard]] std::int64_t head_size() const { return is_fp4() ? 2 * head_bytes() : head_bytes(); }

    void require_scales_fit() const {
        if (!is_fp4() && scales_) {
            refuse(q_.call(), "q has scales, as only FP4 queries do, but its dtype is float8_e4m3fn. Pass (q, None), ",
                   "and fold any scales of q into the weights.");
        }
        if (!is_fp4()) {
            return;
        }
        if (!scales_) {
            refuse(q_.call(), "q has dtype int8, which stands for FP4, but has no scales. Pass (q, q_scales) to ",
                   paged_ ? "fp8_fp4_paged_mqa_logits" : "fp8_fp4_mqa_logits", ", or in C set the option q_scales.");
        }
        scales_->require(q_.rank() - 1, paged_ ? "[B, next_n, H]" : "[Q, H]", {DType::kInt32}, q_,
                         "Pack the UE8M0 scales of each head into one word.");
        scales_->require_shape({q_.shape().values.first(q_.rank() - 1)}, q_,
                               "Pass one word for each head of each query.");
    }

    void require_supported_sizes() const {
        if (heads() < 1 || heads() > kMaxHeads) {
            refuse(q_.call(), "q has shape ", q_.shape(), ", so ", heads(), " heads, but must have from 1 to ",
                   kMaxHeads, ". For more, add up the logits of several calls.");
        }
        const int step = is_fp4() ? kMxScaleBlock : kHeadSizeStep;
        const int largest = is_fp4() ? kMaxFp4HeadSize : kMaxHeadSize;
        if (head_size() < 1 || head_size() > largest || head_size() % step != 0) {
            refuse(q_.call(), "q has shape ", q_.shape(), ", so a head size of ", head_size(),
                   is_fp4() ? " in FP4" : "", ", but that must be a multiple of ", step, " from ", step, " to ",
                   largest, ". Pad smaller queries and keys with zeros.");
        }
        if (count() > kMaxExtent) {
            refuse(q_.call(), "q has shape ", q_.shape(), ", but a call takes at most ", kMaxExtent,
                   " queries. Split the call into smaller ones.");
        }
    }

    void require_logits_fit(std::int64_t columns) const {
        if (count() * columns > kMaxOutputElements) {
            refuse(q_.call(), "the logits would have shape [", count(), ", ", columns, "], but the largest output has ",
                   kMaxOutputElements, " elements. Split the call into smaller ones.");
        }
        logits_.require(2, "[queries, columns]", {DType::kFP32, DType::kBF16}, q_);
        if (logits_.rows() != count() || logits_.columns() != columns) {
            refuse(q_.call(), "logits has shape ", logits_.shape(), ", but the other arguments need [", count(), ", ",
                   columns, "]. Pass an output of that shape.");
        }
    }

    // q as [queries, H, D].
    [[nodiscard]] Matrix flattened() const {
        require_aligned_rows(q_);
        const Tensor& q = q_.tensor();
        const std::int64_t head_stride = heads() > 1 ? q.strides[q.rank - 2] : head_bytes();
        return {.data = q.data,
                .dtype = value_type(),
                .row_stride = head_stride,
                .column_stride = 1,
                .group_stride = query_stride(q_, paged_, heads() * head_stride)};
    }

    // q's scales as [queries, H].
    [[nodiscard]] Matrix flattened_scales() const {
        if (!scales_) {
            return {};
        }
        return {.data = checked_data(*scales_),
                .dtype = DType::kInt32,
                .row_stride = query_stride(*scales_, paged_, 0),
                .column_stride = stride_of(*scales_, scales_->rank() - 1)};
    }

    Argument q_;
    std::optional<Argument> scales_;
    Argument weights_;
    Argument logits_;
    bool paged_;
    bool cleans_;
};

void require_keys_fit(const Argument& kv, const Queries& queries) {
    kv.require(2, "[L, D]", {queries.q().dtype()}, queries.q(),
               "Quantise keys and queries alike: both to FP8, or both to FP4.");
    if (kv.columns() != queries.head_bytes()) {
        refuse(kv.call(), "kv has shape ", kv.shape(), ", but q is ", queries.q().shape(),
               ". Pass keys and queries of one head size.");
    }
}

FlatKeys checked_keys(const Argument& kv, const Argument& scales, const Queries& queries) {
    queries.checked_data(kv);
    require_aligned_rows(kv);
    Matrix values = kv.matrix();
    values.dtype = queries.value_type();
    return {.values = values,
            .scales = {.data = queries.checked_data(scales),
                       .dtype = queries.key_scale_type(),
                       .column_stride = kv.rows() > 1 ? scales.tensor().strides[0] : 1}};
}

void require_cache_fits(const Argument& cache, const Queries& queries) {
    cache.require(4, queries.is_fp4() ? "[pages, block_kv, 1, D / 2 + 4]" : "[pages, block_kv, 1, D + 4]",
                  {DType::kUInt8}, queries.q(), "View it as bytes.");
    const auto& shape = cache.tensor().shape;
    const std::int64_t key_bytes = queries.head_bytes() + kScaleBytes;
    if (shape[1] < 1 || shape[2] != 1 || shape[3] != key_bytes) {
        refuse(cache.call(), "kv_cache has shape ", cache.shape(), ", but q is ", queries.q().shape(),
               ", which needs [pages, block_kv, 1, ", key_bytes, "] with block_kv at least 1. Pass pages of ",
               queries.is_fp4() ? "FP4 keys, each followed by a word of UE8M0 scales for each of its keys."
                                : "FP8 keys, each followed by its keys' float32 scales.");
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

Pages checked_pages(const Argument& cache, const Argument& table, const Queries& queries) {
    queries.checked_data(cache);
    queries.checked_data(table);
    const Tensor& tensor = cache.tensor();
    const std::int64_t count = tensor.shape[0];
    const std::int64_t size = tensor.shape[1];
    const std::int64_t page_bytes = size * tensor.shape[3];
    const std::int64_t stride = count > 1 ? tensor.strides[0] : page_bytes;
    const bool pages_are_packed = tensor.strides[3] == 1 && (size == 1 || tensor.strides[1] == tensor.shape[3]);
    if (!pages_are_packed || stride < page_bytes || stride % kScaleBytes != 0) {
        refuse(cache.call(), "kv_cache has shape ", cache.shape(), " and strides ", cache.strides(),
               ", but each page must be contiguous, and the first stride a multiple of ", kScaleBytes,
               " that is at least ", page_bytes, ". Pass a contiguous cache.");
    }
    if (!starts_at_multiple(cache, kScaleBytes)) {
        refuse(cache.call(), "kv_cache starts at ", tensor.data,
               ", but its scales need an address that is a multiple of ", kScaleBytes, ". Pass an aligned cache.");
    }
    return {.data = tensor.data,
            .stride = stride,
            .count = static_cast<int>(count),
            .size = static_cast<int>(size),
            .table = table.matrix()};
}

}  // namespace

void mqa_logits(const char* call, const IndexerArguments& arguments, const UnpagedKeys& keys,
                const CallContext& context) {
    const Queries queries(call, arguments, /*paged=*/false);
    const Argument kv(call, "kv", keys.kv);
    const Argument scales(call, "kv's scale tensor", keys.kv_scales);
    const Argument starts(call, "cu_seq_len_k_start", keys.starts);
    const Argument ends(call, "cu_seq_len_k_end", keys.ends);
    require_keys_fit(kv, queries);
    require_one_for_each(scales, queries.key_scale_type(), "[L]", kv.rows(), kv);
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
    Pages pages = covered > 0 ? checked_pages(cache, table, queries) : Pages{};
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
