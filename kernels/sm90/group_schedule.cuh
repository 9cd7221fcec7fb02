// The tiles of RowSpanSchedule (kernels/common/schedule/group_schedules.h), in the same order, found faster.
//
// That one scans the layout for each tile, which takes longer than a tile with a short K. Here each lane keeps one of
// 32 groups with the running sum of their tiles, so that most tiles need only a vote. On an H200 that saves a fifth
// with 256 groups of 4 x 7168 x 256.
#pragma once

#include "kernels/ptx/control.cuh"
#include "kernels/ptx/lanes.cuh"

namespace gemmsmith::sm90 {

// Returns once a warp may read a layout of groups of rows. A constant one is complete before the kernel starts.
DEVICE_INLINE void wait_for_layout(const ScheduleShape& shape, const int* layout, bool is_constant) {
    if (is_constant) {
        ptx::fence_acquire();  // L1 may hold what an earlier call kept at this address
    } else {
        ptx::pdl_wait();
    }
    // The search for a tile reads 32 groups at a time, and would otherwise wait for L2 at each step.
    if (shape.grouping != Grouping::kRowIndices && 32 * lane_index() < shape.groups) {
        ptx::prefetch_line_to_l1(layout + 32 * lane_index());
    }
}

template <typename Counter = NoCounter>
class GroupWindowSchedule {
public:
    DEVICE_INLINE GroupWindowSchedule(const ScheduleShape& shape, const int* layout, int cluster, int rank,
                                      Counter counter = {})
        : shape_(shape),
          layout_(layout),
          cursor_(shape, shape.splits_tail ? count_cluster_tiles() : 0, cluster, counter),
          rank_(rank) {}

    DEVICE_INLINE Tile next() {
        while (true) {
            const Tile tile = next_of_list();
            if (!is_needless(tile, shape_)) {
                return tile;
            }
        }
    }

private:
    DEVICE_INLINE Tile next_of_list() {
        const u32 index = cursor_.next(shape_);
        u32 later_groups = 0;
#pragma unroll 1
        while ((later_groups = __ballot_sync(kAllLanes, index < end_)) == 0) {
            first_group_ += 32;
            if (first_group_ >= shape_.groups) {
                return {};
            }
            rows_ = first_group_ + lane_index() < shape_.groups
                        ? rows_of_group<WarpLanes>(shape_, layout_, first_group_ + lane_index())
                        : Span{};
            tile_rows_ = tile_rows_of(rows_);
            end_ = __shfl_sync(kAllLanes, end_, 31) + running_sum(tile_rows_ * shape_.cluster_tile_columns);
        }
        const int lane = WarpLanes::lowest_bit(later_groups);
        const u32 tile_rows = __shfl_sync(kAllLanes, tile_rows_, lane);
        const u32 within = index - (__shfl_sync(kAllLanes, end_, lane) - tile_rows * shape_.cluster_tile_columns);
        ClusterTilePosition position{0, static_cast<int>(within)};
        if (tile_rows > static_cast<u32>(shape_.raster_group)) {
            position = locate_cluster_tile(within, tile_rows, shape_.cluster_tile_columns, shape_.raster_group);
        } else if (tile_rows > 1) {
            position = {static_cast<int>(within % tile_rows), static_cast<int>(within / tile_rows)};
        }
        const Span rows{__shfl_sync(kAllLanes, rows_.first, lane), __shfl_sync(kAllLanes, rows_.length, lane)};
        Tile tile = tile_in_span(shape_, rows, static_cast<int>(tile_rows), position, rank_);
        tile.group = first_group_ + lane;
        tile.part = cursor_.part();
        return tile;
    }

    [[nodiscard]] DEVICE_INLINE u32 tile_rows_of(Span rows) const {
        return ceil_div(static_cast<u32>(rows.length), static_cast<u32>(shape_.tile_m));
    }

    [[nodiscard]] DEVICE_INLINE i64 count_cluster_tiles() const {
        return WarpLanes::sum(shape_.groups, [&](int group) {
            return tile_rows_of(rows_of_group<WarpLanes>(shape_, layout_, group)) * shape_.cluster_tile_columns;
        });
    }

    const ScheduleShape& shape_;
    const int* layout_;
    ListCursor<Counter> cursor_;
    int rank_;
    int first_group_ = -32;
    // Of this lane's group.
    Span rows_;
    u32 tile_rows_ = 0;
    u32 end_ = 0;  // of its cluster tiles in the list
};

}  // namespace gemmsmith::sm90
