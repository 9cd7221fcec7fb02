// Joins a plan with a problem's addresses, which gives the kernels' parameters.
#pragma once

#include <iosfwd>

#include "backends/portable/plan.h"
#include "backends/sm90/plan.h"
#include "core/problems/gemm.h"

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
Parameters bind(const plan::Plan& plan, const GemmProblem& problem, std::byte* workspace, std::ostream* log);
PortableParameters bind(const plan::PortablePlan& plan, const GemmProblem& problem, std::byte* workspace,
                        std::ostream* log);

}  // namespace gemmsmith::engine
