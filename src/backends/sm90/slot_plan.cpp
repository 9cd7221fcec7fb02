// Plans the GEMMs of kernels/sm90/gemm/slot_gemm.cuh. They only stream weights, so a few rules do.
#include "backends/sm90/slot_plan.h"

#include <algorithm>
#include <cmath>

#include "backends/sm90/tilings.h"

namespace gemmsmith::sm90 {
namespace {

using launch::Request;

constexpr int kUsualCtasPerSm = 2;  // with more stages than theirs, the next GEMM finds no room

int slot_count(const Request& request) {
    return request.grouping == Grouping::kSlots ? request.m : request.m * request.top_k;
}

// The share of a router's choices that name a local expert, if all experts are equally popular.
double local_share(const Request& request) {
    return std::min(1.0, 1.0 * request.groups / request.expert_numbers);
}

double busy_ctas(const GemmPlan& plan) {
    return std::min<double>(plan.launch.ctas, local_slots(plan.request) * ceil_div(plan.request.n, kSlotTiling.n()));
}

// Of CTAs that only find that they have no slot.
double idle_waves(const GemmPlan& plan, const Gpu& gpu) {
    return (plan.launch.ctas - busy_ctas(plan)) / (kUsualCtasPerSm * gpu.sms);
}

// Where two CTAs for each SM are too few for one wave, it is the count whose last wave is fullest. That gains a layer
// 3% to 8% on an H200.
int best_ctas_per_sm(const GemmPlan& plan, const Gpu& gpu) {
    const auto ctas_of_sm = static_cast<int>(std::ceil(busy_ctas(plan) / gpu.sms));
    if (ctas_of_sm <= kUsualCtasPerSm) {
        return kUsualCtasPerSm;
    }
    return round_up(ctas_of_sm, 3) < round_up(ctas_of_sm, 4) ? 3 : 4;
}

double weight_bytes(const Request& request) {
    return 1.0 * request.n * request.k;
}

}  // namespace

double local_slots(const Request& request) {
    return std::max(1.0, slot_count(request) * local_share(request));
}

double repeating_slots(const Request& first) {
    const double tokens = 1.0 * first.m / first.top_k;
    const double chance = std::min(1.0, 1.0 * first.top_k / first.expert_numbers);  // that a token takes an expert
    return local_slots(first) - first.groups * (1 - std::pow(1 - chance, tokens));
}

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

// The constants are from bench/fusions.py on an H200. More CTAs on an SM each stream more slowly, so waves are counted
// at the usual number.
launch::Estimate slot_estimate(const GemmPlan& plan, const Gpu& gpu) {
    constexpr double kStartUs = 2.5;
    constexpr double kCtaBytesPerUs = 40e3;  // what one CTA streams, beside others
    constexpr double kClusterUs = 0.12;      // for each CTA of a cluster
    constexpr double kIdleWaveUs = 2;
    constexpr double kOtherDepthUs = 0.3;  // for each CTA per SM beside the best count
    const Request& request = plan.request;
    const double waves = std::max(1.0, busy_ctas(plan) / (kUsualCtasPerSm * gpu.sms));
    // Where only some experts are local, the CTA with the most slots has more than its share.
    const double cta_blocks =
        std::max<double>(request.k_blocks(), plan.resident_a.blocks * std::sqrt(local_share(request)));
    return {.fixed = kStartUs + kIdleWaveUs * idle_waves(plan, gpu) + kClusterUs * plan.choice.split_k * waves +
                     kOtherDepthUs * std::abs(plan.choice.ctas_per_sm - best_ctas_per_sm(plan, gpu)),
            .latency = waves * cta_blocks * kSlotTiling.n() * kBlockBytes / kCtaBytesPerUs,
            .memory = local_slots(request) * weight_bytes(request) / gpu.memory_bytes_per_us};
}

// Over 196 layers of 8 to 512 experts on an H100 and an H200, this choice loses 0.2% on average.
bool slots_beat_sorting(const GemmPlan& first, const Gpu& gpu) {
    constexpr double kSortingUs = 11;      // what routing, gathering, activating and combining add as kernels
    constexpr double kLayoutUs = 0.01;     // more for each expert, since the grouped GEMMs search the layout
    constexpr double kRereadFactor = 0.4;  // an expert's later reads come mostly from L2
    constexpr double kReadSlowness = 0.1;  // short-lived CTAs stream more slowly than persistent ones
    constexpr double kIdleWaveUs = 0.7;
    const Request& request = first.request;
    const double reads = kRereadFactor * repeating_slots(request) + kReadSlowness * local_slots(request);
    return reads * weight_bytes(request) / gpu.memory_bytes_per_us + kIdleWaveUs * idle_waves(first, gpu) <
           kSortingUs + kLayoutUs * request.groups;
}

}  // namespace gemmsmith::sm90
