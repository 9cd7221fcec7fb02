// Two strided tensors share a byte if, stepping forwards from the first byte of one and backwards from the last byte of
// the other, the steps can meet. That is so if the distance between those two bytes is a sum of the tensors' strides,
// each taken no more often than its dimension allows. A bounded search looks for such a sum.
#include "ops/args/overlap.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "kernels/common/arithmetic.h"

namespace gemmsmith::ops {
namespace {

// The limit on the search. Views with one row pitch take a few steps, and others about one for each row.
constexpr std::int64_t kSearchSteps = std::int64_t{1} << 22;

class StrideSums {
public:
    StrideSums(const Tensor& first, const Tensor& second) {
        insert({.stride = 1, .reach = bytes_of(first.dtype) + bytes_of(second.dtype) - 2});
        insert_dimensions(first);
        insert_dimensions(second);
        merge_gapless();
    }

    bool contain(std::int64_t distance) {
        std::int64_t reach = 0;
        for (std::size_t index = 0; index < count_; ++index) {
            reach += terms_[index].reach;
        }
        return search(count_ - 1, distance, reach);
    }

private:
    // Stands for the byte offsets 0, stride, 2 * stride, ..., reach.
    struct Term {
        std::int64_t stride;
        std::int64_t reach;
    };

    // Keeps the terms in ascending order of stride.
    void insert(Term term) {
        std::size_t place = count_++;
        for (; place > 0 && terms_[place - 1].stride > term.stride; --place) {
            terms_[place] = terms_[place - 1];
        }
        terms_[place] = term;
    }

    void insert_dimensions(const Tensor& tensor) {
        for (int dimension = 0; dimension < tensor.rank; ++dimension) {
            if (tensor.shape[dimension] > 1 && tensor.strides[dimension] > 0) {
                const std::int64_t stride = tensor.strides[dimension] * bytes_of(tensor.dtype);
                insert({.stride = stride, .reach = stride * (tensor.shape[dimension] - 1)});
            }
        }
    }

    // A term that only continues the one before it, with no gap, is folded into it.
    void merge_gapless() {
        std::size_t last = 0;
        for (std::size_t index = 1; index < count_; ++index) {
            const Term term = terms_[index];
            if (term.stride % terms_[last].stride == 0 && term.stride <= terms_[last].reach + terms_[last].stride) {
                terms_[last].reach += term.reach;
            } else {
                terms_[++last] = term;
            }
        }
        count_ = last + 1;
    }

    // Whether terms 0 to `last`, which reach `reach` together, can add up to `distance`.
    bool search(std::size_t last, std::int64_t distance, std::int64_t reach) {
        if (last == 0) {
            return distance <= reach;  // the first stride is one byte
        }
        const Term term = terms_[last];
        const std::int64_t rest = reach - term.reach;
        const std::int64_t least = round_up(std::max<std::int64_t>(distance - rest, 0), term.stride);
        for (std::int64_t offset = least; offset <= std::min(distance, term.reach); offset += term.stride) {
            if (--steps_left_ < 0 || search(last - 1, distance - offset, rest)) {
                return true;
            }
        }
        return false;
    }

    std::array<Term, 2 * Tensor::kMaxRank + 1> terms_{};
    std::size_t count_ = 0;
    std::int64_t steps_left_ = kSearchSteps;
};

}  // namespace

std::int64_t span_bytes(const Tensor& tensor) {
    std::int64_t elements = 1;
    for (int dimension = 0; dimension < tensor.rank; ++dimension) {
        std::int64_t reach = 0;
        if (__builtin_mul_overflow(tensor.shape[dimension] - 1, tensor.strides[dimension], &reach) ||
            reach > kMaxSpanBytes) {
            return kMaxSpanBytes + 1;
        }
        elements += reach;
    }
    return elements * bytes_of(tensor.dtype);
}

bool overlap(const Tensor& first, const Tensor& second) {
    const std::int64_t first_span = span_bytes(first);
    const std::int64_t second_span = span_bytes(second);
    // Unsigned, so that a second tensor that ends before the first begins wraps to a huge distance.
    const std::uintptr_t distance = reinterpret_cast<std::uintptr_t>(second.data) + (second_span - 1) -
                                    reinterpret_cast<std::uintptr_t>(first.data);
    if (distance >= static_cast<std::uintptr_t>(first_span + second_span - 1)) {
        return false;
    }
    return StrideSums(first, second).contain(static_cast<std::int64_t>(distance));
}

}  // namespace gemmsmith::ops
