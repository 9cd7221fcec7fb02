// Joins a plan with a problem's addresses, which gives the kernels' parameters.
#pragma once

#include <iosfwd>

#include "core/gemm_problem.h"
#include "plan/plan.h"
#include "plan/portable.h"

namespace gemmsmith::engine {

template <typename Gemm>
struct AnyParameters {
    std::optional<KTableParams> k_table;
    std::optional<RepackParams> repack_a;
    std::optional<RepackParams> repack_b;
    Gemm gemm;
};

using Parameters = AnyParameters<GemmParams>;
using PortableParameters = AnyParameters<PortableGemmParams>;

// Tensor maps are listed in `log`, if there is one.
Parameters bind(const plan::Plan& plan, const GemmProblem& problem, std::byte* scratch, std::ostream* log);
PortableParameters bind(const plan::PortablePlan& plan, const GemmProblem& problem, std::byte* scratch,
                        std::ostream* log);

}  // namespace gemmsmith::engine
