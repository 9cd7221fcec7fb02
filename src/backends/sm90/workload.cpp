// Counts the tiles, mainloop iterations and bytes of a plan, for the cost model.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backends/sm90/cost_model.h"

namespace gemmsmith::sm90 {
namespace {

// Totals over one column of tiles.
struct Column {
    double cluster_tiles = 0;
    double rows = 0;
    double busy_warpgroups = 0;
    double loaded_rows = 0;
    double stackable = 0;  // tiles that can share a cluster with the next one of their group, and multicast b

    // Adds `count` GEMMs of this many rows.
    void add(const GemmPlan& plan, int gemm_rows, double count) {
        const Tiling& tiling = plan.config.tiling;
        const int whole_tiles = gemm_rows / tiling.m();
        const int rest = gemm_rows % tiling.m();
        const int warpgroup_rows = tiling.swap_ab() ? tiling.m() : tiling.m() / tiling.warpgroups;
        const int short_rows = plan.config.short_box_rows();
        const int box_rows = plan.config.has_known_tiles() ? 1 : (short_rows > 0 ? short_rows : tiling.m());
        cluster_tiles += count * ceil_div(gemm_rows, plan.schedule.cluster_tile_m());
        stackable += count * (ceil_div(gemm_rows, tiling.m()) & ~1);
        rows += count * gemm_rows;
        busy_warpgroups += count * ceil_div(gemm_rows, warpgroup_rows) * (tiling.swap_ab() ? tiling.warpgroups : 1);
        loaded_rows += count * (whole_tiles * tiling.m() + std::min(tiling.m(), round_up(rest, box_rows)));
    }
};

Column column_of(const GemmPlan& plan) {
    const launch::Request& request = plan.request;
    Column column;
    if (!groups_rows(request.grouping)) {
        column.add(plan, request.m, launch::d_matrices(request.grouping, request.groups));
        return column;
    }
    if (request.grouping == Grouping::kRowIndices) {
        // Tiles lie on a fixed grid, and a group that starts inside one adds another.
        const int tile_m = plan.schedule.tile_m;
        const int groups = std::min(request.groups, (request.m - 1) / request.alignment + 1);
        const double inside = (groups - 1) * (1 - std::gcd(request.alignment, tile_m) / static_cast<double>(tile_m));
        column.add(plan, request.m, 1);
        column.cluster_tiles += inside;
        const double with_neighbour = std::sqrt(std::max(0.0, 1 - groups / column.cluster_tiles));  // on average
        column.stackable = plan.schedule.raster_group > 1 ? with_neighbour * column.cluster_tiles : 0;
        return column;
    }
    // Routing is uneven, so groups are taken to spread around their mean.
    constexpr std::array kSpread = {0.3, 0.5,  0.65, 0.73, 0.79, 0.85, 0.9, 0.95,
                                    1.0, 1.05, 1.1,  1.16, 1.22, 1.29, 1.6, 2.9};
    for (const double factor : kSpread) {
        const double rows = std::min<double>(std::ceil(request.mean_rows() * factor), request.m);
        column.add(plan, static_cast<int>(rows), static_cast<double>(request.groups) / kSpread.size());
    }
    return column;
}

// The most that one worker gets, averaged over the counts within a share of `tile_count_spread` around `items`.
double waves(double items, double workers, double tile_count_spread) {
    const double share = items / workers;
    const auto integral_of_ceil = [](double end) { return std::ceil(end) * (end - std::ceil(end) / 2 + 0.5); };
    if (tile_count_spread == 0) {
        return std::ceil(share);
    }
    return (integral_of_ceil(share * (1 + tile_count_spread)) - integral_of_ceil(share * (1 - tile_count_spread))) /
           (2 * tile_count_spread * share);
}

// A tail wave whose tiles are split in two takes a little over half as long.
double waves_with_tail_split(double items, double workers, double tile_count_spread) {
    constexpr double kSavedShare = 0.85;
    const double in_halves = waves(2 * items, workers, tile_count_spread) / 2;
    return std::max(1.0, std::lerp(waves(items, workers, tile_count_spread), in_halves, kSavedShare));
}

}  // namespace

Workload workload_of(const GemmPlan& plan, const Gpu& gpu) {
    const launch::Request& request = plan.request;
    const ScheduleShape& shape = plan.schedule;
    const Column column = column_of(plan);
    const bool certain = !groups_rows(request.grouping) ||
                         (request.grouping == Grouping::kRowIndices && shape.tile_m == request.alignment);
    const double tile_count_spread =
        certain ? 0 : 0.1 + 0.6 / std::sqrt(request.groups);  // many groups even each other out
    const bool symmetric = request.grouping == Grouping::kSymmetric;
    const double cluster_tiles = symmetric ? static_cast<double>(shape.cluster_tiles) * shape.groups
                                           : column.cluster_tiles * shape.cluster_tile_columns;
    const double row_tiles = column.cluster_tiles * shape.cluster_tile_m() / shape.tile_m;
    const double k = groups_k(request.grouping) ? static_cast<double>(request.k) / request.groups
                                                : static_cast<double>(request.k) * request.terms();

    Workload work{};
    work.tiles = cluster_tiles * shape.cluster_size();
    work.tiles_per_cta =
        (shape.splits_tail ? waves_with_tail_split : waves)(cluster_tiles, shape.clusters, tile_count_spread);
    if (plan.config.tiling.streams_k) {
        work.tiles_per_cta = cluster_tiles / shape.clusters;
    }
    work.ctas_on_sm = ceil_div(shape.clusters, gpu.cluster_capacity.at(shape.cluster_size()));
    work.tiles_on_sm = work.ctas_on_sm == 1
                           ? work.tiles_per_cta
                           : waves(cluster_tiles, gpu.cluster_capacity.at(shape.cluster_size()), tile_count_spread);
    work.k_blocks = std::ceil(std::ceil(k / plan.config.block_elements()) / shape.split_k);

    // When every CTA has one tile, the fullest decides.
    const bool fullest = work.tiles_per_cta == 1 && !groups_rows(request.grouping) && request.m >= shape.tile_m;
    work.busy_warpgroups = fullest ? plan.config.tiling.warpgroups : column.busy_warpgroups / row_tiles;
    work.loaded_rows = fullest ? shape.tile_m : column.loaded_rows / row_tiles;
    work.stored_rows = fullest ? shape.tile_m : column.rows / row_tiles;
    const double stacked = shape.multicast == Multicast::kEither ? column.stackable / column.cluster_tiles : 0;
    work.multicast_a = shape.may_multicast_a() ? 1 - stacked : 0;
    work.multicast_b = shape.multicast == Multicast::kB ? 1 : stacked;
    const double fetched_a = column.loaded_rows / row_tiles * (1 - work.multicast_a / 2);
    work.b_share = plan.config.fp4() ? (kFp4RowBytes + (request.b.has_packed_scales() ? 4.0 : 16.0)) / kBlockBytes : 1;
    const double fetched_b = work.b_share * shape.tile_n * (1 - work.multicast_b / 2);
    work.fetched_rows = fetched_a + fetched_b;

    const double gemms = std::min<double>(request.terms() > 1 ? 1 : request.groups, column.cluster_tiles);
    const double b_rows = work.b_share * gemms * request.n;
    const double row_bytes = k * bytes_of(request.a.element);
    const double whole_tiles = work.tiles / shape.split_k;
    const double refetched =
        b_rows > column.rows ? whole_tiles * fetched_b - b_rows : whole_tiles * fetched_a - column.rows;
    work.refetched_bytes = std::clamp(refetched, 0.0, std::max(b_rows, column.rows)) * row_bytes;
    // CTAs drift apart when some tiles are partial. L2 must then hold all the weights that they are reading.
    const bool uneven = groups_rows(request.grouping) || request.m % shape.cluster_tile_m() != 0;
    const double drift = uneven ? std::min(1.0, 2 * gemms / column.cluster_tiles) * (1 - 1 / work.tiles_per_cta) : 0;
    const double in_use = plan.launch.ctas * fetched_b * row_bytes / static_cast<double>(gpu.l2_bytes);
    work.missed_bytes = b_rows > column.rows ? work.refetched_bytes * drift * std::min(1.0, in_use) : 0;
    work.read_bytes = (column.rows + (symmetric ? 0 : b_rows)) * row_bytes;
    work.written_bytes = column.rows * request.n * plan.config.d_bytes();
    return work;
}

}  // namespace gemmsmith::sm90
