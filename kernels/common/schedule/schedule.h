// The persistent tile schedulers that need no group layout. Tests on the host run the same code.
//
// A *cluster tile* is what a cluster computes at once: one tile, or two that multicast an operand. All cluster tiles
// form one list, in raster order, and each *wave* hands the next `clusters` of them to the clusters.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/integers.h"
#include "kernels/common/schedule/grouping.h"
#include "kernels/common/schedule/tile.h"

namespace gemmsmith {

// The operand that the two CTAs of a cluster have in common. Each loads half of it, and TMA multicasts that to both.
enum class Multicast : unsigned char {
    kNone,
    kA,
    kB,
    kEither,  // for groups of rows: b where a group has two tiles one above the other, and a elsewhere
};

// A cluster uses either split-K or multicast. With split-K it computes at most one tile.
struct ScheduleShape {
    int m = 0;
    int n = 0;
    int k_blocks = 0;  // of all the groups, where they are summed
    int tile_m = 0;
    int tile_n = 0;
    int split_k = 1;
    int split_reciprocal = 1 << 16;  // ceil(65536 / split_k), to divide small numbers with a multiplication
    Multicast multicast = Multicast::kNone;
    bool splits_tail = false;  // see TailWave
    int cluster_tile_columns = 0;
    u32 cluster_tiles = 0;  // of one GEMM with m rows
    int clusters = 1;
    int wave_rotation = 0;  // see Stride; from 0 to `clusters`
    int raster_group = 1;   // rows of cluster tiles that are walked together, so that a wave shares operands in L2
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

    [[nodiscard]] constexpr int cluster_tile_m() const { return multicast == Multicast::kB ? 2 * tile_m : tile_m; }
    [[nodiscard]] constexpr int cluster_tile_n() const { return may_multicast_a() ? 2 * tile_n : tile_n; }
};

// For a schedule whose tiles are all dealt in advance. kernels/sm90/gemm/tile_counter.cuh is the other kind.
struct NoCounter {
    static constexpr bool is_used() { return false; }
    static constexpr u32 take() { return 0; }
};

// Which of the list's cluster tiles a cluster takes. Its first is its own number, and the rest come from a counter if
// there is one. Otherwise it takes one of each wave, and its slot rotates from wave to wave. A partial tile recurs in
// the list with every column. If the slots were fixed, some clusters could get all the partial tiles, run ahead, and no
// longer share the others' operands in L2.
template <typename Counter>
class Stride {
public:
    constexpr Stride(int cluster, Counter counter) : slot_(cluster | kNotStarted), counter_(counter) {}

    // Must come before each cluster tile. Returns how far down the list that is from the last, and at first 0.
    constexpr u32 advance(const ScheduleShape& shape) {
        if (slot_ >= kNotStarted) {
            slot_ -= kNotStarted;
            return 0;
        }
        const u32 previous = slot_;
        if (counter_.is_used()) {
            slot_ = shape.clusters + counter_.take();
            return slot_ - previous;
        }
        slot_ += shape.wave_rotation;
        slot_ -= slot_ < static_cast<u32>(shape.clusters) ? 0 : shape.clusters;
        return shape.clusters + slot_ - previous;
    }

private:
    static constexpr u32 kNotStarted = 0xffff0000;  // a flag of its own would cost the scheduler warp a register

    u32 slot_;  // in the wave, or with a counter in the whole list
    [[no_unique_address]] Counter counter_;
};

// If the last wave would leave at least half the clusters idle, each of its cluster tiles goes to two clusters, which
// compute one MMA subtile each. That shortens the wave, needs no workspace, and changes no result.
class TailWave {
public:
    constexpr TailWave(const ScheduleShape& shape, i64 cluster_tiles) {
        if (shape.splits_tail && cluster_tiles < kNever) {
            const u32 rest = static_cast<u32>(cluster_tiles) % shape.clusters;
            first_ = rest > 0 && 2 * rest <= static_cast<u32>(shape.clusters) ? cluster_tiles - rest : kNever;
        }
    }

    [[nodiscard]] constexpr bool is_split() const { return first_ != kNever; }

    // `position` counts along the list, with each split cluster tile counted twice.
    [[nodiscard]] constexpr u32 cluster_tile_at(u32 position) const {
        return position > first_ ? first_ + (position - first_) / 2 : position;
    }
    [[nodiscard]] constexpr Part part_at(u32 position) const {
        if (!is_split() || position < first_) {
            return Part::kWhole;
        }
        return (position - first_) % 2 == 0 ? Part::kFirstSubtile : Part::kSecondSubtile;
    }

private:
    static constexpr u32 kNever = ~0U;

    u32 first_ = kNever;
};

// A cluster's position in a list of `cluster_tiles` cluster tiles.
template <typename Counter>
class ListCursor {
public:
    constexpr ListCursor(const ScheduleShape& shape, i64 cluster_tiles, int cluster, Counter counter)
        : tail_wave_(shape, cluster_tiles), position_(cluster), stride_(cluster, counter) {}

    // Moves on to the cluster's next cluster tile, which may be past the end of the list.
    constexpr u32 next(const ScheduleShape& shape) {
        position_ += stride_.advance(shape);
        return tail_wave_.cluster_tile_at(position_);
    }
    [[nodiscard]] constexpr Part part() const { return tail_wave_.part_at(position_); }

private:
    TailWave tail_wave_;
    u32 position_;
    Stride<Counter> stride_;
};

struct ClusterTilePosition {
    int row;
    int column;
};

// Walks each raster group column by column. Odd ones run backwards, so they begin with the columns that L2 still holds.
constexpr ClusterTilePosition locate_cluster_tile(u32 index, u32 rows, u32 columns, u32 raster_group) {
    const u32 raster_index = index / (raster_group * columns);
    const u32 top = raster_index * raster_group;
    const u32 height = smaller(raster_group, rows - top);
    const u32 within = index - top * columns;
    const u32 column = within / height;
    return {static_cast<int>(top + within % height),
            static_cast<int>(raster_index % 2 == 0 ? column : columns - 1 - column)};
}

// The tile that CTA `rank` computes of a cluster tile, in a GEMM with m rows.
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

// A symmetric GEMM's square tiles, on and below the diagonal. The triangle's upper rows are rotated by 180 degrees to
// fill the gaps beside its lower ones, which makes a rectangle that can be rasterised like any other.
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

// A cluster's position in a list that holds the same cluster tiles for each group in turn.
template <typename Counter>
class GroupCursor {
public:
    constexpr GroupCursor(int cluster, Counter counter) : cluster_tile_(cluster), stride_(cluster, counter) {}

    // Moves on to the cluster's next cluster tile. Returns false past the last group.
    constexpr bool next(const ScheduleShape& shape) {
        cluster_tile_ += stride_.advance(shape);
        group_ += static_cast<int>(cluster_tile_ / shape.cluster_tiles);
        cluster_tile_ %= shape.cluster_tiles;
        return group_ < shape.groups;
    }

    [[nodiscard]] constexpr int group() const { return group_; }
    [[nodiscard]] constexpr u32 cluster_tile() const { return cluster_tile_; }

private:
    int group_ = 0;
    u32 cluster_tile_;
    Stride<Counter> stride_;
};

template <bool kSymmetric, typename Counter = NoCounter>
class BatchSchedule {
public:
    constexpr BatchSchedule(const ScheduleShape& shape, int cluster, int rank, Counter counter = {})
        : shape_(shape), cursor_(cluster, counter), rank_(rank) {}

    constexpr Tile next() {
        if (!cursor_.next(shape_)) {
            return {};
        }
        const u32 cluster_tile = cursor_.cluster_tile();
        Tile tile =
            kSymmetric ? tile_of_triangle(shape_, cluster_tile) : tile_of_cta(shape_, shape_.m, cluster_tile, rank_);
        tile.group = cursor_.group();
        return tile;
    }

private:
    const ScheduleShape& shape_;
    GroupCursor<Counter> cursor_;
    int rank_;
};

template <typename Counter = NoCounter>
class DenseSchedule {
public:
    constexpr DenseSchedule(const ScheduleShape& shape, int cluster, int rank, Counter counter = {})
        : shape_(shape), cursor_(shape, shape.cluster_tiles, cluster, counter), rank_(rank) {}

    constexpr Tile next() {
        const u32 cluster_tile = cursor_.next(shape_);
        if (cluster_tile >= shape_.cluster_tiles) {
            return {};
        }
        Tile tile = tile_of_cta(shape_, shape_.m, cluster_tile, rank_);
        tile.part = cursor_.part();
        if (shape_.split_k > 1) {
            tile.first_block = shape_.k_blocks * rank_ / shape_.split_k;
            tile.blocks = shape_.k_blocks * (rank_ + 1) / shape_.split_k - tile.first_block;
        }
        return tile;
    }

private:
    const ScheduleShape& shape_;
    ListCursor<Counter> cursor_;
    int rank_;
};

}  // namespace gemmsmith
