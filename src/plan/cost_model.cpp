#include "plan/cost_model.h"

#include <algorithm>

namespace gemmsmith::plan {

double estimate_us(const Plan& plan, const Gpu& gpu) {
    const ScheduleShape& shape = plan.schedule;
    const double steps = ceil_div(shape.patches, shape.clusters);
    const double per_sm = ceil_div(plan.launch.blocks, gpu.sms);
    const double cycles = std::max(shape.tile_m * shape.tile_n / 32.0, (shape.tile_m + shape.tile_n) * 128 / 50.0);
    return 2 + 0.1 * shape.split + steps * per_sm * ceil_div(shape.k_blocks, shape.split) * cycles / 1700;
}

}  // namespace gemmsmith::plan
