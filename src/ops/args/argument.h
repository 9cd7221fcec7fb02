// The checks that any tensor argument of any call can be put to. They build text only when they fail.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/error.h"
#include "core/problems/gemm.h"
#include "core/tensor.h"

namespace gemmsmith::ops {

inline constexpr auto kFloatTypes = {DType::kBF16, DType::kFP16, DType::kFP32};

// Refuses an option that the call does not take.
void require_absent(const char* call, const char* name, bool given);

// In these two, `fix` is appended to the message, so it starts with a space.
void require_not_negative(const char* call, const char* name, std::int64_t value, const char* fix = "");
int checked_int(const char* call, const char* name, std::int64_t value, std::int64_t least,
                std::int64_t most = kMaxExtent, const char* fix = "");

// For alpha and beta.
float checked_factor(const char* call, const char* name, double value);

// A caller's text as one short line of ASCII, for a message.
std::string printable(std::string_view text);

// Prints sizes or strides as "[4, 128]".
struct List {
    std::span<const std::int64_t> values;
};
std::ostream& operator<<(std::ostream& out, List list);

// The shape that a matrix, or one for each group, should have.
struct Shape {
    std::array<std::int64_t, 3> sizes;
    int rank;

    operator List() const { return {std::span(sizes).first(rank)}; }
};

// Prints an argument's name in two parts, so that no string is built unless a check fails.
struct Name {
    const char* base;
    const char* suffix = "";
};
std::ostream& operator<<(std::ostream& out, Name name);

// Which neighbours share a byte of FP4, as the problem sees them.
enum class Pairs : std::uint8_t { kNone, kColumns, kRows };

// A caller's tensor, with the names that messages give to it and to its call. Check the rank before anything else.
class Argument {
public:
    // `transposed` says that the call takes it with its last two dimensions swapped, as an nn call takes b.
    Argument(const char* call, const char* name, const Tensor& tensor, bool transposed = false)
        : call_(call), name_{name}, tensor_(tensor), transposed_(transposed) {}
    Argument(const char* call, const char* name, const Tensor&& tensor, bool transposed = false) = delete;

    [[nodiscard]] const char* call() const { return call_; }
    [[nodiscard]] Name name() const { return name_; }
    [[nodiscard]] const Tensor& tensor() const { return tensor_; }
    [[nodiscard]] DType dtype() const { return tensor_.dtype; }
    [[nodiscard]] int rank() const { return tensor_.rank; }
    [[nodiscard]] bool transposed() const { return transposed_; }
    [[nodiscard]] bool has_elements() const { return std::ranges::count(shape().values, 0) == 0; }

    // This argument's scales, which are transposed if it is. Refuses their absence.
    [[nodiscard]] Argument scales(const std::optional<Tensor>& given) const;

    // The same tensor as FP4, whose rows() and columns() count values. Its strides still count elements.
    [[nodiscard]] Argument as_fp4(Pairs pairs) const {
        Argument paired = *this;
        paired.pairs_ = pairs;
        return paired;
    }
    [[nodiscard]] Pairs pairs() const { return pairs_; }

    // As the caller passed them, for messages.
    [[nodiscard]] List shape() const { return {std::span(tensor_.shape).first(tensor_.rank)}; }
    [[nodiscard]] List strides() const { return {std::span(tensor_.strides).first(tensor_.rank)}; }

    // The sizes as the problem sees them: swapped back if transposed. A vector is one row, and a matrix one group.
    [[nodiscard]] std::int64_t groups() const { return tensor_.rank < 3 ? 1 : tensor_.shape[0]; }
    [[nodiscard]] std::int64_t rows() const { return stored_rows() * (pairs_ == Pairs::kRows ? 2 : 1); }
    [[nodiscard]] std::int64_t columns() const {
        return stored_columns() * (pairs_ == Pairs::kColumns ? 2 * bytes_of(tensor_.dtype) : 1);
    }

    // What the caller would pass for these sizes, at this tensor's rank of 2 or 3.
    [[nodiscard]] Shape shape_for(std::int64_t groups, std::int64_t rows, std::int64_t columns) const;
    [[nodiscard]] bool has_shape(List wanted) const { return std::ranges::equal(shape().values, wanted.values); }
    // The method that swaps its last two dimensions in PyTorch.
    [[nodiscard]] const char* transpose_method() const { return tensor_.rank == 2 ? ".t()" : ".mT"; }

    // `form` names the dimensions, as in "[M, K]". Every size must be from 0 to `largest_size`.
    void require_rank(int rank, const char* form, std::int64_t largest_size = kMaxExtent) const;
    void require_dtype(std::initializer_list<DType> allowed, const char* fix = "Convert it first.") const;
    void require_device_of(const Argument& other) const;
    // The three checks above, in that order.
    void require(int rank, const char* form, std::initializer_list<DType> dtypes, const Argument& neighbour,
                 const char* fix = "Convert it first.") const;
    // For a tensor whose shape follows from that of `source`.
    void require_shape(List needed, const Argument& source, const char* fix = "Pass an output of that shape.") const;

    // The checks below are for tensors that have elements.

    // The data is there and aligned, no stride is negative, and the span is within kMaxSpanBytes.
    void require_addressable() const;
    void require_contiguous_rows() const;
    // The tensor is addressable, and no two of its elements share an address.
    void require_writable() const;

    // A dimension of size 1 gets the stride of a packed matrix, and a lone group gets stride 0.
    [[nodiscard]] Matrix matrix() const;

private:
    [[nodiscard]] std::int64_t stored_rows() const { return tensor_.rank < 2 ? 1 : tensor_.shape[row_dimension()]; }
    [[nodiscard]] std::int64_t stored_columns() const { return tensor_.shape[column_dimension()]; }
    [[nodiscard]] int row_dimension() const { return tensor_.rank - (transposed_ ? 1 : 2); }
    [[nodiscard]] int column_dimension() const { return tensor_.rank - (transposed_ ? 2 : 1); }

    const char* call_;
    Name name_;
    const Tensor& tensor_;
    bool transposed_;
    Pairs pairs_ = Pairs::kNone;
};

// The tensors that a call writes, which nothing else may overlap. Tensors with no elements are never read or written,
// so they are not examined and give an absent Matrix.
class Outputs {
public:
    Outputs() = default;
    Outputs(const Argument& writable) : outputs_{writable}, count_(writable.has_elements() ? 1 : 0) {}

    Matrix add(const Argument& output);
    // Checks a tensor that is only read. Add every output first.
    Matrix input(const Argument& input) const;

private:
    std::array<std::optional<Argument>, 4> outputs_;
    int count_ = 0;
};

}  // namespace gemmsmith::ops
