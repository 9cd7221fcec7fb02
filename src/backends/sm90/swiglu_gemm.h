// An expert layer's first product with the gating as its epilogue.
#pragma once

#include <optional>

#include "backends/sm90/plan.h"
#include "core/problems/gemm.h"
#include "kernels/generic/moe/params.h"

namespace gemmsmith::engine {

// Nothing if the GPU has no such kernel for the product, or if two kernels would be faster.
// Of the addresses, only those of b count.
std::optional<plan::Plan> swiglu_plan_for(const GemmProblem& product, bool interleaved, void* stream);

// Leaves the product's d alone.
void run_swiglu_gemm(const plan::Plan& plan, const GemmProblem& product, const Gating& gating, void* stream);

}  // namespace gemmsmith::engine
