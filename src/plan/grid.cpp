#include "plan/grid.h"

#include <algorithm>

#include "kernels/common/group_schedules.h"

namespace gemmsmith::plan {
namespace {

// An upper bound, where the device decides.
std::int64_t most_patches(const ScheduleShape& shape) {
    const std::int64_t partial_rows = shape.grouping == Grouping::kRowEnds ? shape.groups : 0;
    return (shape.patches + partial_rows * shape.patch_columns) * d_matrices(shape.grouping, shape.groups);
}

// Bands of about 2048 rows make the running tiles a near square.
int band_for(const ScheduleShape& shape, int patch_rows) {
    const int most = std::max(1, 2048 / shape.patch_m());
    if (shape.grouping != Grouping::kRowIndices) {
        const int band = ceil_div(patch_rows, ceil_div(patch_rows, most));
        return shape.sharing == Sharing::kEither ? round_up(band, 2) : band;  // which keeps stacked tiles in one band
    }
    // Finding a band costs a look at the layout, which is wasted when all tiles run at once.
    return shape.patches <= static_cast<u32>(shape.clusters) ? 1 : std::min(most, kMaxGroupBand);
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
int shift_for(const ScheduleShape& shape) {
    if (!groups_rows(shape.grouping) && shape.m % shape.patch_m() == 0) {
        return 0;
    }
    int shift = 0;
    while (!is_prime(shape.clusters + shift)) {
        ++shift;
    }
    return shift;
}

}  // namespace

// Under an SM limit there are no more blocks than SMs, because the hardware spreads blocks over all that it has.
int resident_clusters(int size, int blocks_per_sm, const Request& request, const Gpu& gpu) {
    const int sms = request.usable_sms(gpu.sms);
    const int capacity = gpu.cluster_capacity.at(size);
    return sms < gpu.sms ? std::min(capacity, sms / size) : capacity * blocks_per_sm;
}

bool gains_by_halving(ScheduleShape shape) {
    constexpr int kLeastBlocks = 4;  // the fewest that were measured to gain
    shape.halves = shape.k_blocks >= kLeastBlocks;
    return groups_rows(shape.grouping) ? shape.halves : LastRound(shape, shape.patches).is_halved();
}

std::optional<ScheduleShape> schedule_for(const Choice& choice, const Request& request, const Gpu& gpu) {
    const Tiling& tiling = choice.tiling;
    return schedule_for({.tile_m = tiling.m(),
                         .tile_n = tiling.n(),
                         .split = choice.split,
                         .split_reciprocal = ceil_div(1 << 16, choice.split),
                         .sharing = choice.sharing},
                        choice.residents, request, gpu);
}

std::optional<ScheduleShape> schedule_for(ScheduleShape shape, int residents, const Request& request, const Gpu& gpu) {
    shape.m = request.m;
    shape.n = request.n;
    shape.k_blocks = request.k_blocks();
    shape.grouping = request.grouping;
    shape.groups = request.groups;
    shape.alignment = request.alignment;
    const bool symmetric = request.grouping == Grouping::kSymmetric;
    const Triangle triangle{ceil_div(shape.m, shape.tile_m)};
    shape.patch_columns = symmetric ? triangle.columns() : ceil_div(shape.n, shape.patch_n());
    const int patch_rows = symmetric ? triangle.rows() : ceil_div(shape.m, shape.patch_m());
    const std::int64_t patches = std::int64_t{patch_rows} * shape.patch_columns;
    const int resident = resident_clusters(shape.cluster_size(), residents, request, gpu);
    if (resident == 0 || patches > INT32_MAX || (shape.split > 1 && patches > resident)) {
        return std::nullopt;
    }
    shape.patches = static_cast<u32>(patches);
    // More residents must mean more blocks, or it is the same plan again.
    if (residents > 1 && resident_clusters(shape.cluster_size(), residents - 1, request, gpu) >=
                             std::min<std::int64_t>(most_patches(shape), resident)) {
        return std::nullopt;
    }
    // A split that doubles up on only a few SMs has the others wait for those.
    if (residents > 1 && shape.split > 1 && 3 * patches < std::int64_t{2} * resident) {
        return std::nullopt;
    }
    shape.clusters = static_cast<int>(std::min<std::int64_t>(most_patches(shape), resident));
    shape.shift = shift_for(shape);
    shape.band = band_for(shape, patch_rows);
    return shape;
}

}  // namespace gemmsmith::plan
