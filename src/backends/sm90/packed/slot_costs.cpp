#include "backends/sm90/packed/slot_costs.h"

#include <algorithm>
#include <cmath>

#include "backends/sm90/packed/cost_model.h"

namespace gemmsmith::sm90::packed {
namespace {

using launch::Request;

constexpr double kLeastSubtileUs = 0.123;  // of an SM, to expand 64 x 128 weights
constexpr double kBlockLatencyUs = 0.04;   // more for each block of K, unless another warpgroup covers it

// Those that name a local expert, if all experts are equally popular.
double local_slots(const Request& request) {
    const double slots = request.grouping == Grouping::kSlots ? request.m : 1.0 * request.m * request.top_k;
    return std::max(1.0, slots * std::min(1.0, 1.0 * request.groups / request.expert_numbers));
}

}  // namespace

launch::Estimate slot_estimate(const GemmPlan& plan, const Gpu& gpu) {
    constexpr double kStartUs = 2.5;
    constexpr double kPrologueUs = 1;
    constexpr double kCtaUs = 0.003;  // to launch one, and a little more in a cluster
    const Request& request = plan.request;
    const double bytes_per_us = std::min(0.9 * gpu.memory_bytes_per_us, 3.7e6);
    const double slot_tiles = local_slots(request) * ceil_div(request.n, plan.schedule.tile_n);
    const double busy_ctas = std::min<double>(plan.launch.ctas, slot_tiles);
    const double blocks = std::ceil(slot_tiles / busy_ctas - 1e-6) * plan.schedule.k_blocks;
    const double ctas_of_sm = std::ceil(busy_ctas / gpu.sms);
    const double resident = std::min<double>(ctas_of_sm, plan.choice.ctas_per_sm);
    // Room for more CTAs than an SM needs makes each shallower, and lets them crowd onto few SMs.
    const double crowding_us = 0.3 * (plan.choice.ctas_per_sm - resident);
    return {.fixed = kStartUs + crowding_us + kCtaUs * plan.launch.ctas * (plan.schedule.split_k > 1 ? 1.6 : 1),
            .sm = ctas_of_sm * blocks * kLeastSubtileUs * (1 + 0.5 / resident),
            .latency = std::ceil(ctas_of_sm / resident) * (kPrologueUs + blocks * (kLeastSubtileUs + kBlockLatencyUs)),
            .memory = local_slots(request) * kWeightBytes * request.n * request.k / bytes_per_us};
}

bool slots_beat_sorting(const GemmPlan& first, const Gpu& gpu) {
    constexpr double kSortingUs = 10;
    constexpr double kLayoutUs = 0.015;  // more for each expert, since the grouped GEMMs search the layout
    constexpr double kBothGemms = 1.25;  // the second is half as large, and both find those weights in L2
    constexpr double kCtaUs = 0.001;
    const Request& request = first.request;
    const double chance = std::min(1.0, 1.0 * request.top_k / request.expert_numbers);  // that a token takes an expert
    const double experts = request.groups * (1 - std::pow(1 - chance, 1.0 * request.m / request.top_k));
    const double slot_us = kBothGemms * kLeastSubtileUs * request.n / 64 * request.k_blocks() / gpu.sms;
    return (local_slots(request) - experts) * slot_us + kCtaUs * first.launch.ctas <
           kSortingUs + kLayoutUs * request.groups;
}

}  // namespace gemmsmith::sm90::packed
