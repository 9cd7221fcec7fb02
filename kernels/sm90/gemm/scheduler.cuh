// The warp that walks the CTA's schedule and queues its tiles.
#pragma once

#include "kernels/ptx/lanes.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace gemmsmith::sm90 {

template <typename AnySchedule>
DEVICE_INLINE void queue_tiles(const GemmParams& params, AnySchedule schedule) {
    TileQueue queue(params);
    Tile tile;
#pragma unroll 1
    do {
        tile = schedule.next();
        queue.push(tile);
    } while (tile.exists());
}

template <const GemmConfig& config>
DEVICE_INLINE void schedule_tiles(const GemmParams& params) {
    const ScheduleShape& shape = params.schedule;
    const int cluster = ptx::cluster_index();
    const int rank = ptx::cluster_rank();
    if constexpr (config.has_one_output()) {
        queue_tiles(params, DenseSchedule(shape, cluster, rank));
    } else if constexpr (config.has_known_tiles()) {
        queue_tiles(params, BatchSchedule<config.schedule == Schedule::kSymmetric>(shape, cluster, rank));
    } else if constexpr (config.schedule == Schedule::kKGroups) {
        ptx::pdl_wait();
        const bool in_place = params.output.c == params.output.d;
        queue_tiles(params, KGroupSchedule<WarpLanes>(shape, params.k_groups, config.block_elements(), in_place,
                                                      cluster, rank));
    } else {
        if (params.constant_layout) {
            ptx::fence_gpu();  // L1 may hold what an earlier call kept at this address
        } else {
            ptx::pdl_wait();
        }
        if (shape.grouping == Grouping::kRowIndices) {
            queue_tiles(params, RowIndexSchedule<WarpLanes>(shape, params.group_layout, cluster, rank));
        } else {
            // The search for a tile reads 32 groups at a time, and would otherwise wait for L2 at each step.
            if (32 * lane_index() < shape.groups) {
                ptx::prefetch_line_to_l1(params.group_layout + 32 * lane_index());
            }
            queue_tiles(params, RowSpanSchedule<WarpLanes>(shape, params.group_layout, cluster, rank));
        }
    }
}

}  // namespace gemmsmith::sm90
