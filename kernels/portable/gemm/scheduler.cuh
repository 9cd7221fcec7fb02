// One warp walks the CTA's schedule, a tile ahead of the others. The grouping is a run-time value, and the schedule's
// state is kept in shared memory, so that neither costs the mainloop a register.
#pragma once

#include "kernels/portable/gemm/config.h"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/lanes.cuh"

namespace gemmsmith::portable {

struct Work {
    Tile tile;
    KSpan span;  // the tile's range of K
};

struct Control {
    Work work[2];
    u64 schedule[8];
};

static_assert(sizeof(Control) <= PortableConfig::kControlBytes);

template <typename AnySchedule>
DEVICE_INLINE Tile advance(Control& control, bool starts, const AnySchedule& fresh) {
    static_assert(sizeof(AnySchedule) <= sizeof(control.schedule));
    // Selecting between the fresh schedule and the stored one in registers makes the largest tile spill.
    if (starts && lane_index() == 0) {
        memcpy(control.schedule, &fresh, sizeof(fresh));
    }
    __syncwarp();
    AnySchedule schedule = *reinterpret_cast<const AnySchedule*>(control.schedule);
    const Tile tile = schedule.next();
    __syncwarp();
    if (lane_index() == 0) {
        memcpy(control.schedule, &schedule, sizeof(schedule));
    }
    return tile;
}

template <const PortableConfig& config>
DEVICE_INLINE Tile next_tile(const PortableGemmParams& params, Control& control, bool starts) {
    const ScheduleShape& shape = params.schedule;
    const int cta = static_cast<int>(blockIdx.x);
    if (config.can_mirror() && shape.grouping == Grouping::kSymmetric) {
        return advance(control, starts, BatchSchedule<true>(shape, cta, 0));
    }
    if (params.group_layout == nullptr) {
        return advance(control, starts, BatchSchedule<false>(shape, cta, 0));
    }
    ptx::pdl_wait();
    if (params.k_groups != nullptr) {
        const bool in_place = params.output.c == params.output.d;
        return advance(control, starts,
                       KGroupSchedule<WarpLanes>(shape, params.k_groups, config.block_elements(), in_place, cta, 0));
    }
    if (shape.grouping == Grouping::kRowIndices) {
        return advance(control, starts, RowIndexSchedule<WarpLanes>(shape, params.group_layout, cta, 0));
    }
    return advance(control, starts, RowSpanSchedule<WarpLanes>(shape, params.group_layout, cta, 0));
}

template <const PortableConfig& config>
DEVICE_INLINE void schedule_work(const PortableGemmParams& params, Control& control, bool starts, Work& to) {
    Work work{.tile = next_tile<config>(params, control, starts), .span = {.length = params.k}};
    if (params.k_groups != nullptr && work.tile.exists()) {
        work.span = ptx::load_global(params.k_groups[work.tile.group].span);
    }
    if (lane_index() == 0) {
        to = work;
    }
}

}  // namespace gemmsmith::portable
