// The warp that walks the CTA's schedule and queues its tiles.
#pragma once

#include "kernels/common/schedule/stream_k.h"
#include "kernels/ptx/lanes.cuh"
#include "kernels/sm90/gemm/tile_counter.cuh"
#include "kernels/sm90/gemm/widen_params.h"
#include "kernels/sm90/group_schedule.cuh"

namespace gemmsmith::sm90 {

// With a counter, a tile is taken only when the tile loader is about to need it.
template <bool kFirstIsQueued = false>
DEVICE_INLINE void queue_tiles(const GemmParams& params, const auto& counter, auto schedule) {
    TileQueue queue(params);
#pragma unroll 1
    while (true) {
        const Tile tile = schedule.next();
        if (kFirstIsQueued && queue.count() == 0) {
            queue.skip();
        } else {
            queue.push(tile);
        }
        if (counter.is_used()) {
            counter.join();
            if (tile.exists()) {
                barrier_at(control_of(params).tile_wanted).wait((queue.count() - 1) % 2);
            } else {
                counter.leave();
            }
        }
        if (!tile.exists()) {
            return;
        }
    }
}

// Whether kernels/sm90/gemm/widen.cuh has found a value that BF16 cannot hold.
DEVICE_INLINE bool is_flagged(const u8* flags) {
    static_assert(WidenParams::kFlags == 32 * sizeof(uint4));
    ptx::pdl_wait();
    const uint4 words = ptx::load_global_128(flags + sizeof(uint4) * lane_index());
    return !uniform((words.x | words.y | words.z | words.w) == 0);
}

template <const GemmConfig& config>
DEVICE_INLINE void schedule_tiles(const GemmParams& params) {
    if constexpr (config.guarded) {
        if (is_flagged(params.guard) != config.scaled()) {
            TileQueue(params).push(Tile{});
            return;
        }
    }
    const ScheduleShape& shape = params.schedule;
    const int cluster = ptx::cluster_index();
    const int rank = ptx::cluster_rank();
    using Counter = TileCounter<config>;
    const Counter counter(params);
    if constexpr (config.tiling.streams_k) {
        queue_tiles(params, counter, StreamKSchedule<Counter>(shape, cluster, rank, counter));
    } else if constexpr (config.has_one_output()) {
        queue_tiles<config.uses_first_wave()>(params, counter, DenseSchedule<Counter>(shape, cluster, rank, counter));
    } else if constexpr (config.has_known_tiles()) {
        queue_tiles(params, counter,
                    BatchSchedule<config.schedule == Schedule::kSymmetric, Counter>(shape, cluster, rank, counter));
    } else if constexpr (config.schedule == Schedule::kKGroups) {
        ptx::pdl_wait();
        const bool in_place = params.output.c == params.output.d;
        queue_tiles(params, counter,
                    KGroupSchedule<WarpLanes, Counter>(shape, params.k_groups, config.block_elements(), in_place,
                                                       cluster, rank, counter));
    } else {
        wait_for_layout(shape, params.group_layout, params.constant_layout);
        if (config.has_padding() && shape.grouping == Grouping::kRowIndices) {
            using IndexCounter = TileCounter<config, Grouping::kRowIndices>;
            queue_tiles(params, IndexCounter(params),
                        RowIndexSchedule<WarpLanes, IndexCounter>(shape, params.group_layout, cluster, rank,
                                                                  IndexCounter(params)));
        } else {
            queue_tiles(params, counter,
                        GroupWindowSchedule<Counter>(shape, params.group_layout, cluster, rank, counter));
        }
    }
}

}  // namespace gemmsmith::sm90
