// Gives each index of an einsum its role in a batched GEMM.
#pragma once

#include <array>
#include <cstdint>

#include "ops/einsum/checks.h"

namespace gemmsmith::ops {

// One index, or several that step through every tensor as one. Its stride in a tensor that lacks it is 0.
struct Axis {
    std::int64_t size = 1;
    std::int64_t a = 0;
    std::int64_t a_scales = 0;
    std::int64_t b = 0;
    std::int64_t b_scales = 0;
    std::int64_t c = 0;
    std::int64_t d = 0;
};

// A list that never allocates. It has room for every index of an expression.
class Axes {
public:
    [[nodiscard]] int count() const { return count_; }
    [[nodiscard]] const Axis* begin() const { return axes_.data(); }
    [[nodiscard]] const Axis* end() const { return axes_.data() + count_; }

    void add(const Axis& axis) { axes_[count_++] = axis; }

    // Removes one of its own axes. For end() it removes none, and gives an axis of size 1.
    Axis take(const Axis* axis);

private:
    std::array<Axis, std::size_t{2} * Tensor::kMaxRank> axes_;
    int count_ = 0;
};

struct EinsumAxes {
    Grouping kind = Grouping::kNone;  // or kBatch or kSummed
    bool swapped = false;             // the caller's b is the GEMM's a, so `rows` steps through b
    Axis groups;
    Axis rows;
    Axis columns;  // of size 1, or with stride 1 in c and d
    Axis k;        // the summed index
    Axes loops;    // each step along these is a problem of its own
};

// For checked arguments whose d has elements. Throws Error if their strides fit no problem.
EinsumAxes arrange_axes(const char* call, const Expression& expression, const GemmArguments& arguments,
                        const EinsumFacts& facts);

}  // namespace gemmsmith::ops
