// Joins a plan with a problem's addresses, which gives the kernels' parameters.
#pragma once

#include <iosfwd>

#include "core/gemm_problem.h"
#include "plan/plan.h"

namespace gemmsmith::engine {

struct Parameters {
    std::optional<KTableParams> k_table;
    std::optional<RepackParams> repack_a;
    std::optional<RepackParams> repack_b;
    GemmParams gemm;
};

// Tensor maps are listed in `log`, if there is one.
Parameters bind(const plan::Plan& plan, const GemmProblem& problem, std::byte* scratch, std::ostream* log);

}  // namespace gemmsmith::engine
