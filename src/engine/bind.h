// Joins a plan with a problem's addresses, which gives the kernels' parameters.
#pragma once

#include <iosfwd>

#include "core/gemm_problem.h"
#include "plan/plan.h"

namespace gemmsmith::engine {

// Returns the step's parameters, and makes `values` describe the copy.
RepackParams bind_repack(const plan::RepackStep& step, Matrix& values, std::int64_t rows, std::int64_t k,
                         std::byte* scratch);

// The problem's operands must be ones that the copy engine can address. Tensor maps are listed in `log`, if given.
GemmParams bind_gemm(const plan::Plan& plan, const GemmProblem& problem, std::ostream* log);

}  // namespace gemmsmith::engine
