#include "ops/indexer/operands.h"

#include <algorithm>

namespace gemmsmith::ops::indexer {
namespace {

constexpr int kRowAlignment = 16;  // what TMA needs of an address and of a stride
constexpr int kScaleBytes = sizeof(float);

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

}  // namespace

bool starts_at_multiple(const Argument& argument, int bytes) {
    return reinterpret_cast<std::uintptr_t>(argument.tensor().data) % bytes == 0;
}

void require_one_for_each(const Argument& vector, DType dtype, const char* form, std::int64_t size,
                          const Argument& source) {
    const Tensor& tensor = vector.tensor();
    vector.require(tensor.rank == 2 && tensor.shape[1] == 1 ? 2 : 1, form, {dtype}, source);
    if (tensor.shape[0] != size) {
        refuse(vector.call(), vector.name(), " has shape ", vector.shape(), ", but must be ", form, ", and ",
               source.name(), " is ", source.shape(), ". Pass ", size, " entries.");
    }
}

std::int64_t stride_of(const Argument& argument, int dimension) {
    const Tensor& tensor = argument.tensor();
    return dimension < tensor.rank && tensor.shape[dimension] > 1 ? tensor.strides[dimension] : 0;
}

Queries::Queries(const char* call, const IndexerArguments& arguments, bool paged)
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

std::optional<IndexerProblem> Queries::problem(std::int64_t columns, std::int64_t keys) const {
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

void Queries::require_scales_fit() const {
    if (!is_fp4() && !scales_) {
        return;
    }
    if (!scales_) {
        refuse(q_.call(), "q has dtype int8, which stands for FP4, but has no scales. Pass (q, q_scales) to ",
               "a call whose name starts with fp8_fp4, or in C pass q_scales.");
    }
    scales_->require(q_.rank() - 1, paged_ ? "[B, next_n, H]" : "[Q, H]", {DType::kInt32}, q_,
                     is_fp4() ? "Pack the UE8M0 scales of each head into one word."
                              : "For MXFP8, pack the UE8M0 scales of each head into one word. Fold other scales into "
                                "the weights, and pass (q, None).");
    scales_->require_shape({q_.shape().values.first(q_.rank() - 1)}, q_, "Pass one word for each head of each query.");
}

void Queries::require_supported_sizes() const {
    if (heads() < 1 || heads() > kMaxHeads) {
        refuse(q_.call(), "q has shape ", q_.shape(), ", so ", heads(), " heads, but must have from 1 to ", kMaxHeads,
               ". For more, add up the logits of several calls.");
    }
    const int step = is_mx() ? kMxScaleBlock : kHeadSizeStep;
    const int largest = is_mx() ? kMaxMxHeadSize : kMaxHeadSize;
    if (head_size() < 1 || head_size() > largest || head_size() % step != 0) {
        const char* mx_format = is_fp4() ? " in FP4" : " in MXFP8";
        refuse(q_.call(), "q has shape ", q_.shape(), ", so a head size of ", head_size(), is_mx() ? mx_format : "",
               ", but that must be a multiple of ", step, " from ", step, " to ", largest,
               ". Pad smaller queries and keys with zeros.");
    }
    if (count() > kMaxExtent) {
        refuse(q_.call(), "q has shape ", q_.shape(), ", but a call takes at most ", kMaxExtent,
               " queries. Split the call into smaller ones.");
    }
}

void Queries::require_logits_fit(std::int64_t columns) const {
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

Matrix Queries::flattened() const {
    require_aligned_rows(q_);
    const Tensor& q = q_.tensor();
    const std::int64_t head_stride = heads() > 1 ? q.strides[q.rank - 2] : head_bytes();
    return {.data = q.data,
            .dtype = value_type(),
            .row_stride = head_stride,
            .column_stride = 1,
            .group_stride = query_stride(q_, paged_, heads() * head_stride)};
}

Matrix Queries::flattened_scales() const {
    if (!scales_) {
        return {};
    }
    return {.data = checked_data(*scales_),
            .dtype = DType::kInt32,
            .row_stride = query_stride(*scales_, paged_, 0),
            .column_stride = stride_of(*scales_, scales_->rank() - 1)};
}

void require_keys_fit(const Argument& kv, const Argument& scales, const Queries& queries) {
    kv.require(2, "[L, D]", {queries.q().dtype()}, queries.q(),
               "Quantise keys and queries alike: both to FP8, or both to FP4.");
    if (kv.columns() != queries.head_bytes()) {
        refuse(kv.call(), "kv has shape ", kv.shape(), ", but q is ", queries.q().shape(),
               ". Pass keys and queries of one head size.");
    }
    if (queries.value_type() == DType::kE4M3 && scales.dtype() == (queries.is_mx() ? DType::kFP32 : DType::kInt32)) {
        refuse(kv.call(), scales.name(), " has dtype ", scales.dtype(), ", but q has ", queries.is_mx() ? "" : "no ",
               "scales. For MXFP8 give both int32 words of UE8M0 scales. Otherwise pass (q, None), and a float32 scale "
               "for each key.");
    }
    require_one_for_each(scales, queries.key_scale_type(), "[L]", kv.rows(), kv);
}

FlatKeys checked_keys(const Argument& kv, const Argument& scales, const Queries& queries) {
    queries.checked_data(kv);
    require_aligned_rows(kv);
    Matrix values = kv.matrix();
    values.dtype = queries.value_type();
    return {.values = values,
            .scales = {.data = queries.checked_data(scales),
                       .dtype = queries.key_scale_type(),
                       .column_stride = kv.rows() > 1 ? scales.tensor().strides[0] : 1},
            .count = static_cast<int>(kv.rows())};
}

void require_cache_fits(const Argument& cache, const Queries& queries) {
    cache.require(4, queries.is_fp4() ? "[pages, block_kv, 1, D / 2 + 4]" : "[pages, block_kv, 1, D + 4]",
                  {DType::kUInt8}, queries.q(), "View it as bytes.");
    const auto& shape = cache.tensor().shape;
    const std::int64_t key_bytes = queries.head_bytes() + kScaleBytes;
    if (shape[1] < 1 || shape[2] != 1 || shape[3] != key_bytes) {
        refuse(cache.call(), "kv_cache has shape ", cache.shape(), ", but q is ", queries.q().shape(),
               ", which needs [pages, block_kv, 1, ", key_bytes, "] with block_kv at least 1. Pass pages of ",
               queries.is_fp4() ? "FP4" : "FP8", " keys, each followed by ",
               queries.is_mx() ? "a word of UE8M0 scales for each of its keys." : "its keys' float32 scales.");
    }
}

Pages checked_pages(const Argument& cache, const Queries& queries) {
    queries.checked_data(cache);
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
    return {.data = tensor.data, .stride = stride, .count = static_cast<int>(count), .size = static_cast<int>(size)};
}

}  // namespace gemmsmith::ops::indexer
