// Plans the GEMMs of kernels/sm90/gemm/slot_gemm.cuh. They only stream weights, so a few rules do.
#include "backends/sm90/slot_plan.h"

#include <algorithm>
#include <cmath>

#include "backends/sm90/tilings.h"

namespace gemmsmith::sm90 {
namespace {

using launch::Request;

constexpr double kSmBytesPerUs = 70e3;  // the most that one SM can load
constexpr double kCtaStartUs = 1.5;     // from a CTA's launch until its first weights arrive

int slot_count(const Request& request) {
    return request.grouping == Grouping::kSlots ? request.m : request.m * request.top_k;
}

// The share of a router's choices that name a local expert, if all experts are equally popular.
double local_share(const Request& request) {
    return std::min(1.0, 1.0 * request.groups / request.expert_numbers);
}

double weight_bytes(const Request& request) {
    return 1.0 * request.n * request.k;
}

}  // namespace

std::optional<GemmPlan> slot_plan(const Choice& choice, const Request& request, const Gpu& gpu) {
    constexpr int kLeastStages = 4;
    const int slots_of_row = request.grouping == Grouping::kSummedSlots ? request.top_k : 1;
    const i64 tiles = i64{request.m} * ceil_div(request.n, kSlotTiling.n());
    // Under an SM limit only a persistent grid keeps off the other SMs.
    if (choice.tiling != kSlotTiling || choice.multicast != Multicast::kNone || choice.split_k > slots_of_row ||
        choice.ctas_per_sm > kSlotTiling.max_ctas_per_sm || gpu.cluster_capacity.at(choice.split_k) == 0 ||
        tiles * choice.split_k > INT32_MAX || request.usable_sms(gpu.sms) < gpu.sms) {
        return std::nullopt;
    }
    const i64 blocks = i64{ceil_div(slots_of_row, choice.split_k)} * request.k_blocks();
    const int budget = shared_budget(choice.ctas_per_sm, gpu);
    if (blocks * kBlockBytes > budget) {
        return std::nullopt;
    }
    GemmPlan plan{.request = request,
                  .choice = choice,
                  .config = config_for(request, kSlotTiling),
                  .schedule = {.m = request.m,
                               .n = request.n,
                               .k_blocks = request.k_blocks(),
                               .tile_m = 1,
                               .tile_n = kSlotTiling.n(),
                               .split_k = choice.split_k,
                               .cluster_tiles = static_cast<u32>(tiles),
                               .clusters = static_cast<int>(tiles),
                               .grouping = request.grouping,
                               .groups = request.groups},
                  .resident_a = {.pitch = 1, .blocks = static_cast<int>(blocks)},
                  // Another token may want the same weights from L2.
                  .b_policy = slot_count(request) == request.top_k ? CachePolicy::kEvictFirst : CachePolicy::kNormal};
    const int summed_slots = request.grouping == Grouping::kSummedSlots ? request.top_k : 0;
    int stages = std::max(kLeastStages, std::min<int>(plan.resident_a.blocks, kMaxStages));
    do {
        plan.layout = lay_out(plan.config, {.stages = stages}, choice.split_k, plan.resident_a, summed_slots);
    } while (plan.layout.bytes > budget && --stages >= kLeastStages);
    if (stages < kLeastStages) {
        return std::nullopt;
    }
    plan.launch = {.ctas = plan.schedule.clusters * choice.split_k,
                   .threads = plan.config.threads(),
                   .cluster = choice.split_k,
                   .shared_bytes = plan.layout.bytes,
                   .dependent = request.pdl};
    plan.estimated_us = slot_estimate(plan, gpu).total();
    return plan;
}

launch::Estimate slot_estimate(const GemmPlan& plan, const Gpu& gpu) {
    constexpr double kLoadUs = 1;        // from a stage's release until it is full again
    constexpr double kBlockUs = 0.07;    // of the mainloop
    constexpr double kClusterUs = 0.04;  // for each CTA of a cluster
    const Request& request = plan.request;
    const double local_slots = std::max(1.0, slot_count(request) * local_share(request));
    const double bytes = local_slots * weight_bytes(request);
    const double busy_ctas = std::min<double>(plan.launch.ctas, local_slots * ceil_div(request.n, kSlotTiling.n()));
    const double cta_blocks = std::max<double>(request.k_blocks(), plan.resident_a.blocks * local_share(request));
    const double waves = std::max(1.0, busy_ctas / (gpu.sms * plan.choice.ctas_per_sm));
    const double idle_waves = (plan.launch.ctas - busy_ctas) / (gpu.sms * plan.choice.ctas_per_sm);
    return {.fixed = kCtaStartUs * (1 + idle_waves) + kClusterUs * plan.choice.split_k,
            .sm = std::ceil(busy_ctas / gpu.sms) * cta_blocks * kSlotTiling.n() * kBlockBytes / kSmBytesPerUs,
            .latency = waves * (kCtaStartUs + cta_blocks * std::max(kBlockUs, kLoadUs / plan.layout.buffering.stages)),
            .memory = bytes / gpu.memory_bytes_per_us};
}

bool slots_beat_sorting(const GemmPlan& first, const Gpu& gpu) {
    constexpr double kSortingUs = 10;  // what routing, gathering, activating and combining add as kernels of their own
    constexpr double kBothGemms = 1.5;
    const Request& request = first.request;
    const double local_slots = request.m * local_share(request);
    const double tokens = 1.0 * request.m / request.top_k;
    const double chance = std::min(1.0, 1.0 * request.top_k / request.expert_numbers);  // that a token takes an expert
    const double experts = request.groups * (1 - std::pow(1 - chance, tokens));
    const double reread_us = (local_slots - experts) * weight_bytes(request) / gpu.memory_bytes_per_us;
    return kBothGemms * (reread_us + slot_estimate(first, gpu).fixed - kCtaStartUs) < kSortingUs;
}

}  // namespace gemmsmith::sm90
