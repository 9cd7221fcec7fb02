// How a block spends its shared memory: on stages first, and what is left on store buffers.
#pragma once

#include "backends/sm90/plan.h"

namespace gemmsmith::plan {

// Nothing if there is no room for two stages.
std::optional<SharedLayout> layout_for(const GemmConfig& config, const ScheduleShape& shape, const Gpu& gpu);

}  // namespace gemmsmith::plan
