// Checks an einsum's tensors as the caller passed them, so that no message shows a permuted view.
#pragma once

#include "ops/args/recipe.h"
#include "ops/einsum/expression.h"
#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

struct EinsumFacts {
    bool writes = false;      // d has elements
    bool multiplies = false;  // a and b have elements. If not, their strides and scales were not examined
    bool blocks_b = false;    // b's scales are each for many rows and a's for one, so the two cannot change places
    Granularity granularity;
};

EinsumFacts check_einsum(const GemmCall& call, const Expression& expression, const GemmArguments& arguments);

}  // namespace gemmsmith::ops
