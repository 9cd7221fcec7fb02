// Each cluster's first tile in a DenseSchedule, from reciprocals that the host works out. The schedule's own divisions
// take half a microsecond, and nothing can be loaded until they end.
#pragma once

#include "kernels/common/divisor.h"
#include "kernels/common/schedule/schedule.h"

namespace gemmsmith {

struct FirstWave {
    Divisor by_raster_group;  // by its cluster tiles
    Divisor by_height;
    Divisor by_last_height;  // the last raster group may have fewer rows
    int last_raster_group;
    int last_height;
    int least_blocks;  // of a CTA's share of K

    static constexpr FirstWave of(const ScheduleShape& shape) {
        const int rows = ceil_div(shape.m, shape.cluster_tile_m());
        const int last = (rows - 1) / shape.raster_group;
        const int last_height = rows - last * shape.raster_group;
        const i64 cluster_tiles = smaller<i64>(i64{shape.raster_group} * shape.cluster_tile_columns, shape.clusters);
        return {.by_raster_group = Divisor::of(static_cast<int>(cluster_tiles)),
                .by_height = Divisor::of(shape.raster_group),
                .by_last_height = Divisor::of(last_height),
                .last_raster_group = last,
                .last_height = last_height,
                .least_blocks = shape.k_blocks / shape.split_k};
    }

    [[nodiscard]] constexpr Tile tile_of(const ScheduleShape& shape, int cluster, int rank) const {
        const int raster_index = by_raster_group.divide(cluster);
        const bool is_last = raster_index == last_raster_group;
        const int top = raster_index * shape.raster_group;
        const int within = cluster - top * shape.cluster_tile_columns;
        const int column = Divisor{is_last ? by_last_height.reciprocal : by_height.reciprocal}.divide(within);
        const int row = top + within - column * (is_last ? last_height : shape.raster_group);
        Tile tile = tile_at(shape, shape.m,
                            {row, raster_index % 2 == 0 ? column : shape.cluster_tile_columns - 1 - column}, rank);

        const int share = shape.split_k > 1 ? rank : 0;
        const int rest = shape.k_blocks - least_blocks * shape.split_k;
        const int earlier_rest = rest * share * shape.split_reciprocal >> 16;
        tile.first_block = least_blocks * share + earlier_rest;
        tile.blocks = least_blocks + (rest * (share + 1) * shape.split_reciprocal >> 16) - earlier_rest;
        return tile;
    }
};

}  // namespace gemmsmith
