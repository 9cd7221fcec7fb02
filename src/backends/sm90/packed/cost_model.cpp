// Estimates a plan's time from what it asks of the SMs, L2 and memory.
#include <algorithm>
#include <cmath>

#include "backends/sm90/packed/plan.h"

namespace gemmsmith::sm90::packed {

launch::Estimate estimate(const GemmPlan& plan, const Gpu& gpu) {
    const launch::Request& request = plan.request;
    const Tiling& tiling = plan.choice.tiling;
    const double rows = request.mean_rows() * (groups_rows(request.grouping) ? 1.3 : 1);
    const double row_tiles = std::ceil(rows / tiling.width);
    const double width = std::max<double>(tiling.width_step(), rows / row_tiles);
    const double tiles = request.groups * row_tiles * ceil_div(request.n, tiling.n()) * plan.choice.split_k;
    const double blocks = 1.0 * request.k_blocks() / plan.choice.split_k;
    const double cycles = tiling.warpgroups * (tiling.subtiles * (100 + width) + width + 30);
    return {.fixed = 2 + 0.1 * plan.choice.split_k + 0.001 * tiling.width,
            .sm = std::ceil(tiles / gpu.sms) * blocks * cycles / 1700,
            .latency = std::ceil(tiles / plan.launch.ctas) * blocks * tiling.subtiles * (200 + 2.5 * width) / 1700,
            .memory = 0.53 * request.groups * request.n * request.k / gpu.memory_bytes_per_us};
}

bool gains_by_fusing(const launch::Request& request, const Gpu& gpu) {
    return has_slots(request.grouping) && request.m <= 32 && !ranked_plans(request, gpu).empty();
}

}  // namespace gemmsmith::sm90::packed
