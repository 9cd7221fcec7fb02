// The planner for the portable GEMM kernels (kernels/portable/gemm/), and their catalogue.
#pragma once

#include <optional>
#include <vector>

#include "backends/generic/preparation.h"
#include "kernels/portable/gemm/config.h"
#include "launch/planning.h"

namespace gemmsmith::portable {

// What the cost model chooses between. The rest of a plan follows from it.
struct Choice {
    PortableTiling tiling;
    int ctas_per_sm = 1;  // they divide the SM's shared memory between them
    int stages = 0;       // 0 for as many as fit and are of use

    GEMMSMITH_FIELDS(ctas_per_sm, stages)  // in text they follow those of the tiling
};

// The details of a launch::Plan.
struct GemmPlan {
    launch::Request request;
    Choice choice;
    generic::Preparation preparation;
    PortableConfig config;
    ScheduleShape schedule;
    cuda::LaunchShape launch;
    int early_stages = 0;  // as in PortableGemmParams
    bool pdl_trigger = true;
    double estimated_us = 0;
};

// Nothing if the choice cannot run this request.
std::optional<GemmPlan> plan_with(const Choice& choice, const launch::Request& request, const Gpu& gpu);

// The fastest by the estimate first. There is at least one.
std::vector<GemmPlan> ranked_plans(const launch::Request& request, const Gpu& gpu);

launch::Estimate estimate(const GemmPlan& plan, const Gpu& gpu);

// For serving: E4M3 or BF16 operands, and E4M3 with FP4 weights.
std::vector<PortableConfig> gemm_kernels(bool serving_only);

// Joins a plan with a problem's addresses, which gives each of the plan's launches its parameters (bind.cpp).
void bind(const GemmPlan& plan, const GemmProblem& problem, launch::Binding& binding);

}  // namespace gemmsmith::portable
