// The planner for Blackwell's GEMM kernels (kernels/sm100/gemm/), and their catalogue.
#pragma once

#include <optional>
#include <vector>

#include "backends/generic/preparation.h"
#include "kernels/sm100/gemm/config.h"
#include "launch/planning.h"

namespace gemmsmith::sm100 {

// What the cost model chooses between. The rest of a plan follows from it.
struct Choice {
    Tiling tiling;
    int split_k = 1;

    GEMMSMITH_FIELDS(split_k)  // in text it follows the fields of the tiling
};

// The details of a launch::Plan.
struct GemmPlan {
    launch::Request request;
    Choice choice;
    generic::Preparation preparation;
    GemmConfig config;
    ScheduleShape schedule;
    cuda::LaunchShape launch;
    bool pdl_trigger = true;
    int watchdog_ms = 0;
    double estimated_us = 0;
};

// Nothing if no mainloop takes these formats.
std::optional<MainLoop> main_loop_for(const OperandFormat& a, const OperandFormat& b);

// Whether one FP32 scale covers all of a tile's rows of b.
constexpr bool has_one_scale(const OperandFormat& b) {
    return b.scale == ScaleType::kFP32 && (b.block_rows == kWholeExtent || b.block_rows == kTileColumns);
}

// Nothing if the choice cannot run this request.
std::optional<GemmPlan> plan_with(const Choice& choice, const launch::Request& request, const Gpu& gpu);

// The fastest by the estimate first. There is at least one.
std::vector<GemmPlan> ranked_plans(const launch::Request& request, const Gpu& gpu);

launch::Estimate estimate(const GemmPlan& plan, const Gpu& gpu);

std::vector<GemmConfig> gemm_kernels();

// Joins a plan with a problem's addresses, which gives each of the plan's launches its parameters (bind.cpp).
void bind(const GemmPlan& plan, const GemmProblem& problem, launch::Binding& binding);

}  // namespace gemmsmith::sm100
