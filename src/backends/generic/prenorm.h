// Chooses the kernel and the grid of tf32_hc_prenorm_gemm.
#pragma once

#include <vector>

#include "core/gpu.h"
#include "core/problems/prenorm.h"
#include "jit/jit.h"
#include "kernels/generic/prenorm/params.h"

namespace gemmsmith::generic {

struct PrenormPlan {
    PrenormConfig config;
    PrenormGrid grid;
};

// Reads only the problem's sizes. An `sm_limit` of 0 means every SM.
PrenormPlan plan_prenorm(const PrenormProblem& problem, const Gpu& gpu, int sm_limit, bool deterministic);

// Every kernel that a plan can name.
std::vector<jit::KernelSource> prenorm_sources(bool has_clusters);

}  // namespace gemmsmith::generic
