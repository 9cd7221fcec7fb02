// The steps by which every GEMM call turns its arguments into a GemmProblem.
#pragma once

#include <optional>

#include "core/problems/gemm.h"
#include "ops/args/operand.h"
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
    bool scaled = false;  // a and b must have scales
};

// Checks ranks, dtypes, devices and the limits on groups and on the output. Sizes are not yet compared.
GemmTensors checked_tensors(const GemmCall& call, const GemmArguments& arguments, Ranks ranks);

void require_output_within_limit(const Argument& d);

// a and b have the same K, and d has their M and N. The operands that have groups agree on how many.
void require_matching_sizes(const GemmTensors& tensors);

// c has d's shape, dtype and device. `form` names d's dimensions.
void require_addend_fits(const Argument& c, const Argument& d, const char* form);
// c is d itself, or shares no memory with it. Both have elements.
void require_in_place_or_apart(const Argument& c, const Argument& d);

// A problem with its sizes, d and epilogue, but no operands or groups. Empty when d has no elements.
std::optional<GemmProblem> describe_output(const Argument& d, const GemmArguments& arguments, std::int64_t k);

// The whole problem but for its groups, which must not be groups along K.
std::optional<GemmProblem> describe_gemm(const GemmTensors& tensors, const GemmArguments& arguments);

// Runs a described problem, if there is one, after the one check that has to read device memory (args/packed_block.h).
void run_described(const std::optional<GemmProblem>& problem, const GemmArguments& arguments,
                   const CallContext& context);

}  // namespace gemmsmith::ops
