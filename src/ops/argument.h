// The checks that any tensor argument of any call can be put to. They build text only when they fail.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>

#include "core/error.h"
#include "core/gemm_problem.h"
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

// A caller's tensor, with the names that messages give to it and to its call. Check the rank before anything else.
class Argument {
public:
    Argument(const char* call, const char* name, const Tensor& tensor) : call_(call), name_(name), tensor_(tensor) {}
    Argument(const char* call, const char* name, const Tensor&& tensor) = delete;

    [[nodiscard]] const char* call() const { return call_; }
    [[nodiscard]] const char* name() const { return name_; }
    [[nodiscard]] const Tensor& tensor() const { return tensor_; }
    [[nodiscard]] List shape() const { return {std::span(tensor_.shape).first(tensor_.rank)}; }
    [[nodiscard]] List strides() const { return {std::span(tensor_.strides).first(tensor_.rank)}; }

    // The last two dimensions. A vector is one row.
    [[nodiscard]] std::int64_t rows() const { return tensor_.rank < 2 ? 1 : tensor_.shape[tensor_.rank - 2]; }
    [[nodiscard]] std::int64_t columns() const { return tensor_.shape[tensor_.rank - 1]; }

    // `form` names the dimensions, as in "[M, K]". Every size must be from 0 to kMaxExtent.
    void require_rank(int rank, const char* form) const;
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

    // The last two dimensions. One of size 1 gets the stride of a packed matrix, whatever the caller gave.
    [[nodiscard]] Matrix matrix() const;

private:
    const char* call_;
    const char* name_;
    const Tensor& tensor_;
};

}  // namespace gemmsmith::ops
