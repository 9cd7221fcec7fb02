// The planner for Hopper's GEMM kernels (kernels/sm90/gemm/), and their catalogue.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "backends/generic/preparation.h"
#include "kernels/sm90/gemm/params.h"

namespace gemmsmith::sm90 {

// What the cost model chooses between. The rest of a plan follows from it.
struct Choice {
    Tiling tiling;
    int ctas_per_sm = 1;  // with fewer than fit, the next kernel can run its prologue beside this one
    int split_k = 1;
    Multicast multicast = Multicast::kNone;
    bool widens = false;  // backends/sm90/widening.h

    GEMMSMITH_FIELDS(ctas_per_sm, split_k, multicast, widens)  // in text they follow those of the tiling

    bool operator==(const Choice&) const = default;
};

struct Widening;

// The details of a launch::Plan. kernels/sm90/gemm/params.h explains the members that the kernel is given.
struct GemmPlan {
    launch::Request request;
    Choice choice;
    generic::Preparation preparation;
    GemmConfig config;
    ScheduleShape schedule;
    ResidentA resident_a;
    SharedLayout layout;
    int preload_blocks = 0;
    int prefetch_blocks = 0;
    bool prefetch_fills_gap = false;  // it is long enough to keep memory busy between two kernels
    bool pdl_trigger = true;
    bool pdl_trigger_late = false;
    bool clears_padding_last = false;
    int prefetch_rows = 0;
    int lead_blocks = 0;  // 0 if the tiles are dealt in advance
    CachePolicy b_policy = CachePolicy::kNormal;
    CachePolicy d_policy = CachePolicy::kNormal;
    int watchdog_ms = 0;
    cuda::LaunchShape launch;
    double estimated_us = 0;
    std::shared_ptr<const Widening> widening;  // null unless the choice widens
};

// What a plan keeps in launch::Plan::optional_bytes: the tile counter, and then stream-K's flags and partial sums.
struct OptionalWorkspace {
    std::size_t flags = sizeof(CounterState);
    std::size_t sums = 0;
    std::size_t bytes = 0;

    explicit OptionalWorkspace(const GemmPlan& plan) : bytes(plan.lead_blocks > 0 ? flags : 0) {
        if (const Tiling& tiling = plan.config.tiling; tiling.streams_k) {
            const std::size_t cuts = plan.launch.ctas;
            sums = round_up(flags + cuts * tiling.consumer_warps() * sizeof(u64),
                            std::size_t{launch::kWorkspaceAlignment});
            bytes = sums + 2 * cuts * tiling.m() * tiling.n() * sizeof(float);
        }
    }
};

constexpr int kMaxStages = 24;

// The shared memory that a CTA may take if an SM is to hold this many.
inline int shared_budget(int ctas_per_sm, const Gpu& gpu) {
    constexpr int kReservedSharedBytes = 1024;  // by the driver, for each resident CTA
    return (gpu.shared_bytes_per_cta + kReservedSharedBytes) / ctas_per_sm - kReservedSharedBytes;
}

// The kernel for a request, with the given tiling.
GemmConfig config_for(const launch::Request& request, const Tiling& tiling);

// Nothing if the choice cannot run this request.
std::optional<GemmPlan> plan_with(const Choice& choice, const launch::Request& request, const Gpu& gpu);

// A plan for every choice that can run the request, the fastest by the cost model first. There is at least one,
// unless the request has a prologue.
std::vector<GemmPlan> ranked_plans(const launch::Request& request, const Gpu& gpu);

// The plan for a choice's fields, which may also override what the planner derives, such as `stages`.
// Throws Error if it cannot run the request.
GemmPlan plan_from_fields(std::string_view fields, const launch::Request& request, const Gpu& gpu);

// Joins a plan with a problem's addresses, which gives each of the plan's launches its parameters (bind.cpp).
// Returns those of the GEMM kernel.
GemmParams& bind(const GemmPlan& plan, const GemmProblem& problem, launch::Binding& binding);

// The tilings that exist for a variant, which is a canonical config whose own tiling is ignored.
std::vector<Tiling> tilings_for(const GemmConfig& variant);

// For serving: E4M3 or BF16 operands, or FP4 weights, K-major, with BF16 output; dense, batched or in groups of rows.
std::vector<GemmConfig> gemm_kernels(bool serving_only);

}  // namespace gemmsmith::sm90
