// The parts that GEMM calls build a GemmProblem from.
#pragma once

#include <optional>

#include "core/problems/gemm.h"
#include "ops/args/argument.h"
#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

// 2 for a matrix, 3 for one matrix for each group, and 1 for an operand that is packed group after group.
struct Ranks {
    int a;
    int b;
    int d;
};

// A call's main tensors. Whatever its suffix, the rows of a and b run along M and N, and their columns along K.
struct GemmTensors {
    Argument a;
    Argument b;
    Argument d;
};

// Checks ranks, dtypes, devices and the limits on groups and on the output. Sizes are not yet compared.
GemmTensors checked_tensors(const GemmCall& call, const GemmArguments& arguments, Ranks ranks);

// Refuses an option that a call does not take.
void require_absent(const GemmCall& call, const char* name, bool given);

// a and b have the same K, and d has their M and N. The operands that have groups agree on how many.
void require_product(const GemmTensors& tensors);

// A problem with its sizes, d, c, bias and alpha, but no operands or groups. Empty when d has no elements.
std::optional<GemmProblem> checked_output(const GemmTensors& tensors, const GemmArguments& arguments, std::int64_t k);

// Both of the above, and the operands, for a call whose scale blocks run along the whole of K.
std::optional<GemmProblem> checked_product(const GemmTensors& tensors, const GemmArguments& arguments);

// As the dtype of an operand's data.
inline bool is_fp4(DType type) {
    return type == DType::kInt8 || type == DType::kUInt8 || type == DType::kE2M1;
}

// As the dtype of scales: plain UE8M0 bytes, which run() takes too.
inline bool is_scale_byte(DType type) {
    return type == DType::kUInt8 || type == DType::kUE8M0;
}

// Whether scales are packed UE8M0 words.
inline bool holds_words(const Tensor& scales) {
    return scales.dtype == DType::kInt32;
}

inline bool holds_words(const std::optional<Tensor>& scales) {
    return scales && holds_words(*scales);
}

// The scales of quantised `values`, with their rank, dtype and device checked. `name` is what messages call them.
Argument checked_scales(const Argument& values, const char* name, const std::optional<Tensor>& scales,
                        bool takes_bytes = false);

// Rank, dtype, device and size, which must be right even when there is nothing to compute.
// `form` is "[M]" or "[G]", and `source` is the tensor that `size` was taken from.
void require_layout_fits(const Argument& layout, const char* form, std::int64_t size, const Argument& source);

// The functions below are for tensors that have elements, after checked_output().

// Any tensor that is only read.
Matrix checked_input(const Argument& input, const Argument& d);
// An operand that has no scales yet.
Operand checked_values(const Argument& values, const Argument& d);
Groups checked_groups(Grouping kind, std::int64_t count, const Argument& layout, const Argument& d);

}  // namespace gemmsmith::ops
