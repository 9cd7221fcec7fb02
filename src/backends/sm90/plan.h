// A plan says which kernels a product launches, and how. Planning is a pure function of the request and the GPU.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <vector>

#include "backends/sm90/source.h"
#include "core/gpu.h"
#include "cuda/kernel.h"
#include "kernels/sm90/gemm/params.h"
#include "launch/request.h"

namespace gemmsmith::plan {

// What the cost model chooses between. The rest of a plan follows from it.
struct Choice {
    Tiling tiling;
    int ctas_per_sm = 1;  // blocks on an SM. With fewer than fit, the next kernel can set up while this one runs
    int split_k = 1;
    Multicast multicast = Multicast::kNone;

    bool operator==(const Choice&) const = default;
};

// Copies an operand to scratch before the product.
struct RepackStep {
    RepackConfig config;
    cuda::LaunchShape launch;
    std::size_t workspace_offset = 0;
    std::int64_t row_bytes = 0;
    int matrices = 1;
};

constexpr int kFewRows = 32;  // up to here, a product only streams its weights

struct Plan {
    Request request;
    Choice choice;
    std::optional<cuda::LaunchShape> k_table;  // writes the table of groups along K, at the start of the scratch
    std::optional<RepackStep> repack_a;
    std::optional<RepackStep> repack_b;
    std::size_t workspace_bytes = 0;

    GemmConfig config;
    ScheduleShape schedule;
    SharedLayout layout;
    int preload_blocks = 0;
    int prefetch_blocks = 0;
    bool pdl_trigger_late = false;
    bool clears_padding_last = false;
    int prefetch_rows = 0;  // of d for each block of K, if the product is added to it
    CachePolicy b_policy = CachePolicy::kNormal;
    CachePolicy d_policy = CachePolicy::kNormal;
    cuda::LaunchShape launch;
    bool pdl_trigger = true;  // not under an SM limit: the next kernel would wait on the SMs that it keeps free
    double estimated_us = 0;
};

// Puts the fastest first. The tile multiples are a wish: they are dropped when no plan meets them.
template <typename AnyPlan>
void rank(std::vector<AnyPlan>& plans) {
    const auto ignores_multiples = [](const AnyPlan& plan) {
        return plan.schedule.tile_m % plan.request.tile_multiple_m != 0 ||
               plan.schedule.tile_n % plan.request.tile_multiple_n != 0;
    };
    if (!std::ranges::all_of(plans, ignores_multiples)) {
        std::erase_if(plans, ignores_multiples);
    }
    std::ranges::stable_sort(plans, {}, &AnyPlan::estimated_us);
}

// Nothing if the choice cannot run this request.
std::optional<Plan> plan_with(const Choice& choice, const Request& request, const Gpu& gpu);

// A plan for every choice that can run the request, the fastest by the cost model first. There is at least one.
std::vector<Plan> ranked_plans(const Request& request, const Gpu& gpu);

}  // namespace gemmsmith::plan
