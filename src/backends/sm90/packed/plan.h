// The planner for the kernels of kernels/sm90/packed/, and their catalogue.
#pragma once

#include <optional>
#include <vector>

#include "backends/generic/preparation.h"
#include "kernels/sm90/packed/slot_params.h"
#include "launch/planning.h"

namespace gemmsmith::sm90::packed {

// What the cost model chooses between. The rest of a plan follows from it.
struct Choice {
    Tiling tiling;
    int split_k = 1;
    int ctas_per_sm = 1;
    int tile_m = tiling.width;  // the wide tiling may leave some of its rows unused, to make more tiles

    GEMMSMITH_FIELDS(split_k, ctas_per_sm, tile_m)  // in text they follow the fields of the tiling
};

// The details of a launch::Plan.
struct GemmPlan {
    launch::Request request;
    Choice choice;
    generic::Preparation preparation;
    Config config;
    ScheduleShape schedule;
    int stages = 0;
    bool leaves_room = false;  // for the next kernel's CTAs, which then start while this one runs
    SharedLayout layout;
    SlotLayout slot_layout;  // in its place, with slots
    cuda::LaunchShape launch;
    int prefetch_blocks = 0;  // these are as in GemmParams
    CachePolicy b_policy = CachePolicy::kNormal;
    bool pdl_trigger = true;
    int watchdog_ms = 0;
    double estimated_us = 0;
};

// Whether the catalogue has a kernel of this tiling for the request.
bool has_tiling(const Tiling& tiling, const launch::Request& request);

// Nothing if the choice cannot run this request.
std::optional<GemmPlan> plan_with(const Choice& choice, const launch::Request& request, const Gpu& gpu);

// The fastest by the estimate first. There is at least one, unless the request has a fusion.
std::vector<GemmPlan> ranked_plans(const launch::Request& request, const Gpu& gpu);

// In catalogue.cpp.
std::vector<Tiling> tilings_for(const Config& kind);
std::vector<Config> gemm_kernels(bool serving_only);
jit::KernelSource source_of(const Config& config);

// Joins a plan with a problem's addresses, which gives each of the plan's launches its parameters (bind.cpp).
void bind(const GemmPlan& plan, const GemmProblem& problem, launch::Binding& binding);

}  // namespace gemmsmith::sm90::packed
