// The warp that walks the CTA's schedule and queues its tiles. The two CTAs of a pair get tiles that differ only in
// their columns.
#pragma once

#include "kernels/ptx/lanes.cuh"
#include "kernels/sm100/gemm/pipeline.cuh"

namespace gemmsmith::sm100 {

template <const GemmConfig& config, typename AnySchedule>
DEVICE_INLINE void queue_tiles(AnySchedule schedule) {
    Shared<config>& shared = shared_of<config>();
#pragma unroll 1
    for (RingPosition<kTileQueueDepth> at;; at.advance()) {
        const Tile tile = schedule.next();
        at.wait_until_emptied(shared.queue[at.slot].empty);
        if (lane_index() == 0) {
            shared.queued[at.slot] = tile;
        }
        shared.queue[at.slot].full.here().arrive_once();
        __syncwarp();
        if (!tile.exists()) {
            return;
        }
    }
}

template <const GemmConfig& config>
DEVICE_INLINE void schedule_tiles(const GemmParams& params) {
    const ScheduleShape& shape = params.schedule;
    const int cluster = ptx::cluster_index();
    const int rank = ptx::cluster_rank();
    if (shape.grouping == Grouping::kNone) {
        queue_tiles<config>(DenseSchedule(shape, cluster, rank));
        return;
    }
    ptx::pdl_wait();
    if (shape.grouping == Grouping::kBatch) {
        queue_tiles<config>(BatchSchedule<false>(shape, cluster, rank));
    } else if (shape.grouping == Grouping::kRowIndices) {
        queue_tiles<config>(RowIndexSchedule<WarpLanes>(shape, params.group_layout, cluster, rank));
    } else if (groups_rows(shape.grouping)) {
        queue_tiles<config>(RowSpanSchedule<WarpLanes>(shape, params.group_layout, cluster, rank));
    } else if constexpr (!config.block_scaled()) {
        const bool in_place = params.output.c == params.output.d;
        queue_tiles<config>(
            KGroupSchedule<WarpLanes>(shape, params.k_groups, config.block_elements(), in_place, cluster, rank));
    }
}

}  // namespace gemmsmith::sm100
