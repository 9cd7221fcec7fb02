// The checks that any tensor argument of any call can be put to. They build text only when they fail.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>

#include "core/error.h"
#include "core/problems/gemm.h"
#include "core/tensor.h"

namespace gemmsmith::ops {

template <typename... Parts>
[[noreturn]] void refuse(const char* call, const Parts&... parts) {
    fail(ErrorKind::kInvalidArgument, call, ": ", parts...);
}

// Prints sizes or strides as "[4, 128]".
struct List {
    std::span<const std::int64_t> values;
};
std::ostream& operator<<(std::ostream& out, List list);

// The shape that a matrix, or one for each group, should have.
struct Shape {
    std::array<std::int64_t, 3> sizes;
    int rank;

    [[nodiscard]] List list() const { return {std::span(sizes).first(rank)}; }
};

// Which neighbours share a byte of FP4, as the problem sees them.
enum class Pairs : std::uint8_t { kNone, kColumns, kRows };

// A caller's tensor, with the names that messages give to it and to its call. Check the rank before anything else.
class Argument {
public:
    // `transposed` says that the call takes it with its last two dimensions swapped, as an nn call takes b.
    Argument(const char* call, const char* name, const Tensor& tensor, bool transposed = false)
        : call_(call), name_(name), tensor_(tensor), transposed_(transposed) {}
    Argument(const char* call, const char* name, const Tensor&& tensor, bool transposed = false) = delete;

    [[nodiscard]] const char* call() const { return call_; }
    [[nodiscard]] const char* name() const { return name_; }
    [[nodiscard]] const Tensor& tensor() const { return tensor_; }
    [[nodiscard]] bool transposed() const { return transposed_; }

    // The same tensor as FP4, whose rows() and columns() count values. Its strides still count bytes.
    [[nodiscard]] Argument as_fp4(Pairs pairs) const {
        Argument paired = *this;
        paired.pairs_ = pairs;
        return paired;
    }
    [[nodiscard]] Pairs pairs() const { return pairs_; }

    // As the caller passed them, for messages.
    [[nodiscard]] List shape() const { return {std::span(tensor_.shape).first(tensor_.rank)}; }
    [[nodiscard]] List strides() const { return {std::span(tensor_.strides).first(tensor_.rank)}; }

    // As the problem sees them, so swapped back if transposed. A vector is one row, and a matrix one group.
    [[nodiscard]] std::int64_t groups() const { return tensor_.rank < 3 ? 1 : tensor_.shape[0]; }
    [[nodiscard]] std::int64_t rows() const { return stored_rows() * (pairs_ == Pairs::kRows ? 2 : 1); }
    [[nodiscard]] std::int64_t columns() const { return stored_columns() * (pairs_ == Pairs::kColumns ? 2 : 1); }

    // What the caller would pass for these sizes, at this tensor's rank of 2 or 3.
    [[nodiscard]] Shape shape_for(std::int64_t groups, std::int64_t rows, std::int64_t columns) const;
    [[nodiscard]] bool has_shape(const Shape& wanted) const {
        return std::ranges::equal(shape().values, wanted.list().values);
    }
    // The method that swaps its last two dimensions in PyTorch.
    [[nodiscard]] const char* transpose_method() const { return tensor_.rank == 2 ? ".t()" : ".mT"; }

    // `form` names the dimensions, as in "[M, K]". Every size must be from 0 to `largest_size`.
    void require_rank(int rank, const char* form, std::int64_t largest_size = kMaxExtent) const;
    void require_dtype(std::initializer_list<DType> allowed, const char* fix = "Convert it first.") const;
    void require_device_of(const Argument& other) const;

    // The checks below are for tensors that have elements.

    // The data is there and aligned, no stride is negative, and the span is within kMaxSpanBytes.
    void require_addressable() const;
    void require_contiguous_rows() const;
    // No two elements share an address. Needs require_addressable().
    void require_distinct_elements() const;
    // Needs require_addressable() of both.
    void require_apart_from(const Argument& input) const;

    // A row or a column of size 1 gets the stride of a packed matrix, and a lone group 0, whatever the caller gave.
    [[nodiscard]] Matrix matrix() const;

private:
    [[nodiscard]] std::int64_t stored_rows() const { return tensor_.rank < 2 ? 1 : tensor_.shape[row_dimension()]; }
    [[nodiscard]] std::int64_t stored_columns() const { return tensor_.shape[column_dimension()]; }
    [[nodiscard]] int row_dimension() const { return tensor_.rank - (transposed_ ? 1 : 2); }
    [[nodiscard]] int column_dimension() const { return tensor_.rank - (transposed_ ? 2 : 1); }

    const char* call_;
    const char* name_;
    const Tensor& tensor_;
    bool transposed_;
    Pairs pairs_ = Pairs::kNone;
};

}  // namespace gemmsmith::ops
