// Which tiles each block computes, and the schedules that need no layout. Tests on the host walk the same code.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/integers.h"
#include "kernels/common/schedule/grouping.h"
#include "kernels/common/schedule/tile.h"

namespace gemmsmith {

// The operand that the two blocks of a cluster have in common. Each loads half of it for both.
enum class Multicast : unsigned char {
    kNone,
    kA,
    kB,
    kEither,  // for groups of rows: b where a group has two tiles one above the other, and a elsewhere
};

// A cluster either splits K or shares an operand. A cluster that splits K takes at most one tile.
struct ScheduleShape {
    int m = 0;
    int n = 0;
    int k_blocks = 0;  // of all the groups, where they are summed
    int tile_m = 0;
    int tile_n = 0;
    int split_k = 1;
    int split_reciprocal = 1 << 16;  // 65536 / split rounded up, which divides small numbers by a multiplication
    Multicast multicast = Multicast::kNone;
    bool splits_tail = false;  // see TailWave
    int cluster_tile_columns = 0;
    u32 cluster_tiles = 0;  // of one product with m rows
    int clusters = 1;
    int wave_rotation = 0;  // of a Seat in each round, from 0 to `clusters`
    int raster_group = 1;   // rows of patches that are walked together, so that the running tiles share operands in L2
    Grouping grouping = Grouping::kNone;
    int groups = 1;
    int alignment = 1;

    [[nodiscard]] constexpr int cluster_size() const { return multicast == Multicast::kNone ? split_k : 2; }

    [[nodiscard]] constexpr bool may_multicast_a() const {
        return multicast == Multicast::kA || multicast == Multicast::kEither;
    }
    [[nodiscard]] constexpr bool may_multicast_b() const {
        return multicast == Multicast::kB || multicast == Multicast::kEither;
    }

    // A patch is what a cluster computes in one step: one tile, or two that share an operand.
    [[nodiscard]] constexpr int cluster_tile_m() const { return multicast == Multicast::kB ? 2 * tile_m : tile_m; }
    [[nodiscard]] constexpr int cluster_tile_n() const { return may_multicast_a() ? 2 * tile_n : tile_n; }
};

// A cluster's place in each round of the list of patches. A short patch recurs in that list with every column. If the
// places were fixed, some clusters could get all the short ones, end early, and drift out of the others' reach in L2.
class WaveRotation {
public:
    constexpr explicit WaveRotation(int cluster) : place_(cluster) {}

    // Moves on to the next round, and returns how far down the list that is.
    constexpr u32 advance(const ScheduleShape& shape) {
        const int moved =
            place_ + shape.wave_rotation < shape.clusters ? shape.wave_rotation : shape.wave_rotation - shape.clusters;
        place_ += moved;
        return shape.clusters + moved;
    }

private:
    int place_;
};

// If the last round of the list would leave at least half the clusters idle, two of them take each of its patches, and
// compute one piece each. That shortens the round, with no scratch and no change in any sum.
class TailWave {
public:
    constexpr TailWave(const ScheduleShape& shape, i64 cluster_tiles) {
        if (shape.splits_tail && cluster_tiles < kNever) {
            const u32 rest = static_cast<u32>(cluster_tiles) % shape.clusters;
            first_ = rest > 0 && 2 * rest <= static_cast<u32>(shape.clusters) ? cluster_tiles - rest : kNever;
        }
    }

    [[nodiscard]] constexpr bool is_split() const { return first_ != kNever; }

    // For a cluster that has come to this place in the list.
    [[nodiscard]] constexpr u32 cluster_tile_at(u32 place) const {
        return place > first_ ? first_ + (place - first_) / 2 : place;
    }
    [[nodiscard]] constexpr Part part_at(u32 place) const {
        if (!is_split() || place < first_) {
            return Part::kWhole;
        }
        return (place - first_) % 2 == 0 ? Part::kFirstSubtile : Part::kSecondSubtile;
    }

private:
    static constexpr u32 kNever = ~0U;

    u32 first_ = kNever;
};

// A cluster's way down a list of `patches` patches.
class ListCursor {
public:
    constexpr ListCursor(const ScheduleShape& shape, i64 cluster_tiles, int cluster)
        : tail_wave_(shape, cluster_tiles), place_(cluster), rotation_(cluster) {}

    [[nodiscard]] constexpr u32 cluster_tile() const { return tail_wave_.cluster_tile_at(place_); }
    [[nodiscard]] constexpr Part part() const { return tail_wave_.part_at(place_); }
    constexpr void advance(const ScheduleShape& shape) { place_ += rotation_.advance(shape); }

private:
    TailWave tail_wave_;
    u32 place_;
    WaveRotation rotation_;
};

struct ClusterTilePosition {
    int row;
    int column;
};

// Walks each band column by column. Odd bands run backwards, so they begin with the columns that L2 still holds.
constexpr ClusterTilePosition locate_cluster_tile(u32 index, u32 rows, u32 columns, u32 raster_group) {
    const u32 raster_index = index / (raster_group * columns);
    const u32 top = raster_index * raster_group;
    const u32 height = smaller(raster_group, rows - top);
    const u32 within = index - top * columns;
    const u32 column = within / height;
    return {static_cast<int>(top + within % height),
            static_cast<int>(raster_index % 2 == 0 ? column : columns - 1 - column)};
}

// Block `rank`'s tile of a patch, in a product with m rows.
constexpr Tile tile_at(const ScheduleShape& shape, int m, ClusterTilePosition cluster_tile, int rank) {
    Tile tile;
    tile.row = cluster_tile.row * shape.cluster_tile_m() + (shape.multicast == Multicast::kB ? rank * shape.tile_m : 0);
    tile.column = cluster_tile.column * shape.cluster_tile_n() + (shape.may_multicast_a() ? rank * shape.tile_n : 0);
    tile.rows = larger(0, smaller(shape.tile_m, m - tile.row));
    tile.blocks = shape.k_blocks;
    return tile;
}

constexpr Tile tile_of_cta(const ScheduleShape& shape, int m, u32 index, int rank) {
    return tile_at(
        shape, m,
        locate_cluster_tile(index, ceil_div(m, shape.cluster_tile_m()), shape.cluster_tile_columns, shape.raster_group),
        rank);
}

// A symmetric product's square tiles, on and below the diagonal. The triangle's upper rows are turned round to fill the
// gaps beside its lower ones, which makes a rectangle that can be walked in bands like any other.
struct Triangle {
    int side;  // in tiles

    [[nodiscard]] constexpr int rows() const { return side - side / 2; }
    [[nodiscard]] constexpr int columns() const { return side / 2 * 2 + 1; }
    [[nodiscard]] constexpr ClusterTilePosition unfold(ClusterTilePosition folded) const {
        const int lower_row = side / 2 + folded.row;
        if (folded.column <= lower_row) {
            return {lower_row, folded.column};
        }
        return {side / 2 - 1 - folded.row, columns() - 1 - folded.column};
    }
};

constexpr Tile tile_of_triangle(const ScheduleShape& shape, u32 index) {
    const Triangle triangle{ceil_div(shape.m, shape.tile_m)};
    const ClusterTilePosition folded =
        locate_cluster_tile(index, triangle.rows(), triangle.columns(), shape.raster_group);
    return tile_at(shape, shape.m, triangle.unfold(folded), 0);
}

// A cluster's place in one list that holds the same patches for each group in turn.
class GroupCursor {
public:
    constexpr explicit GroupCursor(int cluster) : cluster_tile_(cluster), rotation_(cluster) {}

    // Must come before group() and patch() in each round. Returns false past the last group.
    constexpr bool find_group(const ScheduleShape& shape) {
        group_ += static_cast<int>(cluster_tile_ / shape.cluster_tiles);
        cluster_tile_ %= shape.cluster_tiles;
        return group_ < shape.groups;
    }

    [[nodiscard]] constexpr int group() const { return group_; }
    [[nodiscard]] constexpr u32 cluster_tile() const { return cluster_tile_; }
    constexpr void advance(const ScheduleShape& shape) { cluster_tile_ += rotation_.advance(shape); }

private:
    int group_ = 0;
    u32 cluster_tile_;
    WaveRotation rotation_;
};

template <bool kSymmetric>
class BatchSchedule {
public:
    constexpr BatchSchedule(const ScheduleShape& shape, int cluster, int rank)
        : shape_(shape), cursor_(cluster), rank_(rank) {}

    constexpr Tile next() {
        if (!cursor_.find_group(shape_)) {
            return {};
        }
        const u32 cluster_tile = cursor_.cluster_tile();
        Tile tile =
            kSymmetric ? tile_of_triangle(shape_, cluster_tile) : tile_of_cta(shape_, shape_.m, cluster_tile, rank_);
        tile.group = cursor_.group();
        cursor_.advance(shape_);
        return tile;
    }

private:
    const ScheduleShape& shape_;
    GroupCursor cursor_;
    int rank_;
};

class DenseSchedule {
public:
    constexpr DenseSchedule(const ScheduleShape& shape, int cluster, int rank)
        : shape_(shape), cursor_(shape, shape.cluster_tiles, cluster), rank_(rank) {}

    constexpr Tile next() {
        const u32 cluster_tile = cursor_.cluster_tile();
        if (cluster_tile >= shape_.cluster_tiles) {
            return {};
        }
        Tile tile = tile_of_cta(shape_, shape_.m, cluster_tile, rank_);
        tile.part = cursor_.part();
        cursor_.advance(shape_);
        if (shape_.split_k > 1) {
            tile.first_block = shape_.k_blocks * rank_ / shape_.split_k;
            tile.blocks = shape_.k_blocks * (rank_ + 1) / shape_.split_k - tile.first_block;
        }
        return tile;
    }

private:
    const ScheduleShape& shape_;
    ListCursor cursor_;
    int rank_;
};

}  // namespace gemmsmith
