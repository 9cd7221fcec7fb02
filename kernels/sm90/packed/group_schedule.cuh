// The tiles of RowSpanSchedule (kernels/common/schedule/group_schedules.h), in the same order, found faster.
//
// That one scans the layout for each tile, which takes longer than a tile with a short K. Here each lane keeps one of
// 32 groups with the running sum of their tiles, so that most tiles need only a vote. On an H200 that saves a fifth
// with 256 groups of 4 x 7168 x 256.
#pragma once

#include "kernels/ptx/lanes.cuh"

namespace gemmsmith::sm90::packed {

class GroupWindowSchedule {
public:
    DEVICE_INLINE GroupWindowSchedule(const ScheduleShape& shape, const int* layout, int cluster, int rank)
        : shape_(shape),
          layout_(layout),
          cursor_(shape, shape.splits_tail ? count_cluster_tiles() : 0, cluster, {}),
          rank_(rank) {}

    DEVICE_INLINE Tile next() {
        const u32 index = cursor_.next(shape_);
        u32 later_groups = 0;
#pragma unroll 1
        while ((later_groups = __ballot_sync(kAllLanes, index < end_)) == 0) {
            first_group_ += 32;
            if (first_group_ >= shape_.groups) {
                return {};
            }
            rows_ = first_group_ + lane_index() < shape_.groups ? rows_of(first_group_ + lane_index()) : Span{};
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
        Tile tile = tile_at(shape_, __shfl_sync(kAllLanes, rows_.length, lane), position, rank_);
        tile.row += __shfl_sync(kAllLanes, rows_.first, lane);
        tile.group = first_group_ + lane;
        tile.part = cursor_.part();
        return tile;
    }

private:
    [[nodiscard]] DEVICE_INLINE Span rows_of(int group) const {
        const int value = WarpLanes::load(layout_[group]);
        if (shape_.grouping == Grouping::kMasked) {
            return {0, clamp_to(value, shape_.m)};
        }
        return span_to_end(group == 0 ? 0 : WarpLanes::load(layout_[group - 1]), value, shape_.alignment, shape_.m);
    }

    [[nodiscard]] DEVICE_INLINE u32 tile_rows_of(Span rows) const {
        return ceil_div(static_cast<u32>(rows.length), static_cast<u32>(shape_.tile_m));
    }

    [[nodiscard]] DEVICE_INLINE i64 count_cluster_tiles() const {
        return WarpLanes::sum(shape_.groups,
                              [&](int group) { return tile_rows_of(rows_of(group)) * shape_.cluster_tile_columns; });
    }

    const ScheduleShape& shape_;
    const int* layout_;
    ListCursor<NoCounter> cursor_;
    int rank_;
    int first_group_ = -32;
    // Of this lane's group.
    Span rows_;
    u32 tile_rows_ = 0;
    u32 end_ = 0;  // of its cluster tiles in the list
};

}  // namespace gemmsmith::sm90::packed
