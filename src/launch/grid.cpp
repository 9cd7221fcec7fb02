#include "launch/grid.h"

#include <algorithm>

#include "kernels/common/schedule/group_schedules.h"

namespace gemmsmith::plan {
namespace {

// An upper bound, where the device decides.
std::int64_t most_cluster_tiles(const ScheduleShape& shape) {
    const std::int64_t partial_rows = shape.grouping == Grouping::kRowEnds ? shape.groups : 0;
    return (shape.cluster_tiles + partial_rows * shape.cluster_tile_columns) * d_matrices(shape.grouping, shape.groups);
}

// Bands of about 2048 rows make the running tiles a near square.
int raster_group_for(const ScheduleShape& shape, int cluster_tile_rows) {
    const int most = std::max(1, 2048 / shape.cluster_tile_m());
    if (shape.grouping != Grouping::kRowIndices) {
        const int raster_group = ceil_div(cluster_tile_rows, ceil_div(cluster_tile_rows, most));
        return shape.multicast == Multicast::kEither ? round_up(raster_group, 2)
                                                     : raster_group;  // which keeps stacked tiles in one band
    }
    // Finding a band costs a look at the layout, which is wasted when all tiles run at once.
    return shape.cluster_tiles <= static_cast<u32>(shape.clusters) ? 1 : std::min(most, kMaxRasterGroup);
}

bool is_prime(int number) {
    for (int factor = 2; factor * factor <= number; ++factor) {
        if (number % factor == 0) {
            return false;
        }
    }
    return true;
}

// With a prime stride through the list, a cluster meets every row of a band in turn.
int wave_rotation_for(const ScheduleShape& shape) {
    if (!groups_rows(shape.grouping) && shape.m % shape.cluster_tile_m() == 0) {
        return 0;
    }
    int wave_rotation = 0;
    while (!is_prime(shape.clusters + wave_rotation)) {
        ++wave_rotation;
    }
    return wave_rotation;
}

}  // namespace

// Under an SM limit there are no more blocks than SMs, because the hardware spreads blocks over all that it has.
int resident_clusters(int size, int max_ctas_per_sm, const Request& request, const Gpu& gpu) {
    const int sms = request.usable_sms(gpu.sms);
    const int capacity = gpu.cluster_capacity.at(size);
    return sms < gpu.sms ? std::min(capacity, sms / size) : capacity * max_ctas_per_sm;
}

bool gains_by_tail_split(ScheduleShape shape) {
    constexpr int kLeastBlocks = 4;  // the fewest that were measured to gain
    shape.splits_tail = shape.k_blocks >= kLeastBlocks;
    return groups_rows(shape.grouping) ? shape.splits_tail : TailWave(shape, shape.cluster_tiles).is_split();
}

std::optional<ScheduleShape> schedule_for(const Choice& choice, const Request& request, const Gpu& gpu) {
    const Tiling& tiling = choice.tiling;
    return schedule_for({.tile_m = tiling.m(),
                         .tile_n = tiling.n(),
                         .split_k = choice.split_k,
                         .split_reciprocal = ceil_div(1 << 16, choice.split_k),
                         .multicast = choice.multicast},
                        choice.ctas_per_sm, request, gpu);
}

std::optional<ScheduleShape> schedule_for(ScheduleShape shape, int ctas_per_sm, const Request& request,
                                          const Gpu& gpu) {
    shape.m = request.m;
    shape.n = request.n;
    shape.k_blocks = request.k_blocks();
    shape.grouping = request.grouping;
    shape.groups = request.groups;
    shape.alignment = request.alignment;
    const bool symmetric = request.grouping == Grouping::kSymmetric;
    const Triangle triangle{ceil_div(shape.m, shape.tile_m)};
    shape.cluster_tile_columns = symmetric ? triangle.columns() : ceil_div(shape.n, shape.cluster_tile_n());
    const int cluster_tile_rows = symmetric ? triangle.rows() : ceil_div(shape.m, shape.cluster_tile_m());
    const std::int64_t cluster_tiles = std::int64_t{cluster_tile_rows} * shape.cluster_tile_columns;
    const int resident = resident_clusters(shape.cluster_size(), ctas_per_sm, request, gpu);
    if (resident == 0 || cluster_tiles > INT32_MAX || (shape.split_k > 1 && cluster_tiles > resident)) {
        return std::nullopt;
    }
    shape.cluster_tiles = static_cast<u32>(cluster_tiles);
    // More residents must mean more blocks, or it is the same plan again.
    if (ctas_per_sm > 1 && resident_clusters(shape.cluster_size(), ctas_per_sm - 1, request, gpu) >=
                               std::min<std::int64_t>(most_cluster_tiles(shape), resident)) {
        return std::nullopt;
    }
    // A split that doubles up on only a few SMs has the others wait for those.
    if (ctas_per_sm > 1 && shape.split_k > 1 && 3 * cluster_tiles < std::int64_t{2} * resident) {
        return std::nullopt;
    }
    shape.clusters = static_cast<int>(std::min<std::int64_t>(most_cluster_tiles(shape), resident));
    shape.wave_rotation = wave_rotation_for(shape);
    shape.raster_group = raster_group_for(shape, cluster_tile_rows);
    return shape;
}

}  // namespace gemmsmith::plan
