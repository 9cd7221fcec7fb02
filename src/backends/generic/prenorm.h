// Chooses the kernel and the grid of tf32_hc_prenorm_gemm.
#pragma once

#include "core/gpu.h"
#include "core/problems/prenorm.h"
#include "kernels/generic/prenorm/params.h"

namespace gemmsmith::generic {

struct PrenormPlan {
    PrenormConfig config;
    PrenormGrid grid;
};

// Reads only the problem's sizes. `has_clusters` is that of the instruction set, even where no cluster fits the GPU's
// SMs, so that the kernel is one that the warm-up has compiled. An `sm_limit` of 0 means every SM.
PrenormPlan plan_prenorm(const PrenormProblem& problem, const Gpu& gpu, bool has_clusters, int sm_limit,
                         bool deterministic);

}  // namespace gemmsmith::generic
