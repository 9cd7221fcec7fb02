// The kernels of tf32_hc_prenorm_gemm, and the choice among them.
#pragma once

#include <vector>

#include "core/gpu.h"
#include "jit/jit.h"
#include "kernels/generic/prenorm/params.h"

namespace gemmsmith::plan {

// The sizes are those of a checked PrenormProblem.
struct PrenormRequest {
    int m = 1;
    int n = 0;
    int k = 0;
    int splits = 1;
    int sm_limit = 0;  // 0 means every SM
    bool deterministic = false;
    bool portable = false;  // the backend is
};

struct PrenormPlan {
    PrenormConfig config;
    int tiles_across = 1;
    int tiles = 1;     // of all splits
    int clusters = 1;  // in the launch
    int cluster = 1;   // the blocks that share a tile's K
    int steps = 0;     // the most stages that one of them takes for a tile
    bool pdl_trigger = true;
};

PrenormPlan plan_prenorm(const PrenormRequest& request, const Gpu& gpu);

// Every kernel that a plan can name.
std::vector<jit::KernelSource> prenorm_sources(bool portable);

}  // namespace gemmsmith::plan

namespace gemmsmith {

// It shares its argument's namespace, so that engine::kernel_for finds it.
jit::KernelSource source_of(const PrenormConfig& config);

}  // namespace gemmsmith
