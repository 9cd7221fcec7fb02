#include "backends/sm90/packed/slot_costs.h"

#include <algorithm>
#include <cmath>

#include "backends/sm90/packed/cost_constants.h"
#include "backends/sm90/slot_plan.h"

namespace gemmsmith::sm90::packed {
namespace {

constexpr double kSubtileUs = 0.123;      // of an SM, to expand 64 x 128 weights
constexpr double kBlockLatencyUs = 0.04;  // more for each block of K, unless another warpgroup covers it

// Room for more CTAs than an SM needs makes each shallower, and lets them crowd onto few SMs. A first GEMM of one wave
// gains more than that by leaving shared memory to the second, unless it has just one CTA for every SM.
double depth_us(const GemmPlan& plan, double busy_ctas, double resident, const Gpu& gpu) {
    constexpr double kCtaUs = 0.3;
    const int most = plan.choice.tiling.max_ctas_per_sm;
    const bool has_one_for_each = busy_ctas > 0.92 * gpu.sms && busy_ctas <= gpu.sms;
    const bool leaves_room =
        plan.request.grouping == Grouping::kSlots && busy_ctas <= most * gpu.sms && !has_one_for_each;
    return kCtaUs * (leaves_room ? most - plan.choice.ctas_per_sm : plan.choice.ctas_per_sm - resident);
}

}  // namespace

launch::Estimate slot_estimate(const GemmPlan& plan, const Gpu& gpu) {
    constexpr double kStartUs = 2.5;
    constexpr double kPrologueUs = 1;
    constexpr double kCtaUs = 0.003;  // to launch one, and a little more in a cluster
    const launch::Request& request = plan.request;
    const int cluster = plan.schedule.split_k;
    const double slot_tiles = local_slots(request) * ceil_div(request.n, plan.schedule.tile_n);
    const double busy_ctas = std::min<double>(plan.launch.ctas, slot_tiles);
    const double blocks = std::ceil(slot_tiles / busy_ctas - 1e-6) * plan.schedule.k_blocks;
    const double ctas_of_sm = std::ceil(busy_ctas / (gpu.cluster_capacity.at(cluster) * cluster));
    const double waves = std::ceil(ctas_of_sm / plan.choice.ctas_per_sm);
    const double resident = ctas_of_sm / waves;
    const double bytes = local_slots(request) * kWeightBytes * request.n * request.k;
    return {.fixed = kStartUs + depth_us(plan, busy_ctas, resident, gpu) +
                     kCtaUs * plan.launch.ctas * (cluster > 1 ? 1.6 : 1),
            .sm = ctas_of_sm * blocks * kSubtileUs * (1 + 0.5 / resident),
            .latency = waves * (kPrologueUs + blocks * (kSubtileUs + kBlockLatencyUs)),
            .memory = memory_us(bytes, gpu, kFittedConstants)};
}

bool slots_beat_sorting(const GemmPlan& first, const Gpu& gpu) {
    constexpr double kSortingUs = 10;
    constexpr double kLayoutUs = 0.015;  // more for each expert, since the grouped GEMMs search the layout
    constexpr double kRepeatFactor = 2;  // for the second GEMM, and for the further repeats of skewed routing
    constexpr double kCtaUs = 0.001;
    const launch::Request& request = first.request;
    const double slot_us = kSubtileUs * request.n / 64 * request.k_blocks() / gpu.sms;
    return kRepeatFactor * repeating_slots(request) * slot_us + kCtaUs * first.launch.ctas <
           kSortingUs + kLayoutUs * request.groups;
}

}  // namespace gemmsmith::sm90::packed
