// The checks of queries and keys that the indexer's dense and sparse calls share.
#pragma once

#include "ops/args/argument.h"
#include "ops/indexer/indexer.h"

namespace gemmsmith::ops::indexer {

bool starts_at_multiple(const Argument& argument, int bytes);

// A vector with one entry for each of `size` things: [size], or [size, 1].
void require_one_for_each(const Argument& vector, DType dtype, const char* form, std::int64_t size,
                          const Argument& source);

// 0 for a dimension of size 1, whose stride may be anything and could overflow a multiplication.
std::int64_t stride_of(const Argument& argument, int dimension);

// The queries, their weights and the logits, which every logits call has.
class Queries {
public:
    Queries(const char* call, const IndexerArguments& arguments, bool paged);

    [[nodiscard]] const Argument& q() const { return q_; }
    [[nodiscard]] std::int64_t requests() const { return paged_ ? size_from_end(4) : 1; }
    [[nodiscard]] std::int64_t tokens() const { return size_from_end(3); }
    [[nodiscard]] std::int64_t count() const { return requests() * tokens(); }
    [[nodiscard]] std::int64_t head_bytes() const { return size_from_end(1); }
    [[nodiscard]] bool is_fp4() const { return q_.dtype() == DType::kInt8; }
    [[nodiscard]] bool is_mx() const { return scales_.has_value(); }
    [[nodiscard]] DType value_type() const { return is_fp4() ? DType::kE2M1 : DType::kE4M3; }
    [[nodiscard]] DType key_scale_type() const { return is_mx() ? DType::kInt32 : DType::kFP32; }

    // The problem without its keys and the bounds of its windows, or nothing if it would write nothing.
    [[nodiscard]] std::optional<IndexerProblem> problem(std::int64_t columns, std::int64_t keys) const;

    // Checks that an input is addressable and apart from the logits, once problem() has returned a problem.
    void* checked_data(const Argument& input) const { return Outputs(logits_).input(input).data; }

private:
    [[nodiscard]] std::int64_t size_from_end(int place) const { return q_.tensor().shape[q_.rank() - place]; }
    [[nodiscard]] std::int64_t heads() const { return size_from_end(2); }
    [[nodiscard]] std::int64_t head_size() const { return is_fp4() ? 2 * head_bytes() : head_bytes(); }

    void require_scales_fit() const;
    void require_supported_sizes() const;
    void require_logits_fit(std::int64_t columns) const;

    // q as [queries, H, D].
    [[nodiscard]] Matrix flattened() const;

    // q's scales as [queries, H].
    [[nodiscard]] Matrix flattened_scales() const;

    Argument q_;
    std::optional<Argument> scales_;
    Argument weights_;
    Argument logits_;
    bool paged_;
    bool cleans_;
};

// These two check shapes and dtypes.
void require_keys_fit(const Argument& kv, const Argument& scales, const Queries& queries);
void require_cache_fits(const Argument& cache, const Queries& queries);

// These two check addresses and strides, of keys that will be read. The pages come without a table.
FlatKeys checked_keys(const Argument& kv, const Argument& scales, const Queries& queries);
Pages checked_pages(const Argument& cache, const Queries& queries);

}  // namespace gemmsmith::ops::indexer
