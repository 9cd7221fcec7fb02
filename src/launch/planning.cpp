#include "launch/planning.h"

#include <cmath>

#include "core/error.h"
#include "kernels/common/schedule/group_schedules.h"

namespace gemmsmith::launch {
namespace {

// An upper bound, since the sizes of groups are in GPU memory.
std::int64_t most_cluster_tiles(const ScheduleShape& shape) {
    const std::int64_t partial_rows = shape.grouping == Grouping::kRowEnds ? shape.groups : 0;
    return (shape.cluster_tiles + partial_rows * shape.cluster_tile_columns) * d_matrices(shape.grouping, shape.groups);
}

// With raster groups of about 2048 rows, the tiles of one wave form nearly a square, and share most in L2.
int raster_group_for(const ScheduleShape& shape, int cluster_tile_rows) {
    const int most = std::max(1, 2048 / shape.cluster_tile_m());
    if (shape.grouping != Grouping::kRowIndices) {
        const int raster_group = ceil_div(cluster_tile_rows, ceil_div(cluster_tile_rows, most));
        // An even count keeps the two tiles of a cluster that multicasts b in one raster group.
        return shape.multicast == Multicast::kEither ? round_up(raster_group, 2) : raster_group;
    }
    // Here a raster group must be looked up in the layout, which is wasted when there is only one wave.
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

// Partial tiles are cheaper than full ones. With a prime stride through the tiles, each cluster visits every row of a
// raster group in turn, and so gets its share of them. Without that, a GEMM can take 22% longer.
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

// Under an SM limit there are no more CTAs than SMs, because the hardware spreads CTAs over all the SMs it has.
int resident_clusters(int size, int ctas_per_sm, const Request& request, const Gpu& gpu) {
    const int sms = request.usable_sms(gpu.sms);
    const int capacity = gpu.cluster_capacity.at(size);
    return sms < gpu.sms ? std::min(capacity, sms / size) : capacity * ctas_per_sm;
}

cuda::LaunchShape looping_shape(std::int64_t useful_ctas, int threads, int ctas_per_sm, const Request& request,
                                const Gpu& gpu) {
    const std::int64_t resident = resident_clusters(1, ctas_per_sm, request, gpu);
    return {.ctas = static_cast<int>(std::min(useful_ctas, resident)), .threads = threads, .dependent = request.pdl};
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
    // More CTAs per SM must mean a larger grid, or it is the same plan again.
    if (ctas_per_sm > 1 && resident_clusters(shape.cluster_size(), ctas_per_sm - 1, request, gpu) >=
                               std::min<std::int64_t>(most_cluster_tiles(shape), resident)) {
        return std::nullopt;
    }
    // If split-K puts a second CTA on only a few SMs, all the others wait for those.
    if (ctas_per_sm > 1 && shape.split_k > 1 && 3 * cluster_tiles < std::int64_t{2} * resident) {
        return std::nullopt;
    }
    shape.clusters = static_cast<int>(std::min<std::int64_t>(most_cluster_tiles(shape), resident));
    shape.wave_rotation = wave_rotation_for(shape);
    shape.raster_group = raster_group_for(shape, cluster_tile_rows);
    return shape;
}

double smooth_max(std::initializer_list<double> values) {
    double sum = 0;
    for (const double value : values) {
        const double square = value * value;
        sum += square * square * square;
    }
    return std::cbrt(std::sqrt(sum));
}

void refuse_fields(std::string_view fields, const Request& request) {
    fail(ErrorKind::kInvalidArgument, "forced plan: '", fields, "' cannot run ", request, ". Force another.");
}

}  // namespace gemmsmith::launch
