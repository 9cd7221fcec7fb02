// How many blocks a product gets, and the order in which they take its tiles.
#pragma once

#include "backends/sm90/plan.h"

namespace gemmsmith::plan {

// How many clusters may run at once.
int resident_clusters(int size, int max_ctas_per_sm, const Request& request, const Gpu& gpu);

// Whether to halve the last round's tiles. For groups of rows, whether to let the kernel decide.
bool gains_by_tail_split(ScheduleShape shape);

// Nothing if the choice's clusters do not fit.
std::optional<ScheduleShape> schedule_for(const Choice& choice, const Request& request, const Gpu& gpu);

// The same for a shape that has only its tile, split and sharing.
std::optional<ScheduleShape> schedule_for(ScheduleShape shape, int ctas_per_sm, const Request& request, const Gpu& gpu);

}  // namespace gemmsmith::plan
