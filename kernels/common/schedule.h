// Which tiles each block computes, and the schedules that need no layout. Tests on the host walk the same code.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/grouping.h"
#include "kernels/common/integers.h"
#include "kernels/common/tile.h"

namespace gemmsmith {

// The operand that the two blocks of a cluster have in common. Each loads half of it for both.
enum class Sharing : unsigned char {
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
    int split = 1;
    int split_reciprocal = 1 << 16;  // 65536 / split rounded up, which divides small numbers by a multiplication
    Sharing sharing = Sharing::kNone;
    bool halves = false;  // see LastRound
    int patch_columns = 0;
    u32 patches = 0;  // of one product with m rows
    int clusters = 1;
    int shift = 0;  // of a Seat in each round, from 0 to `clusters`
    int band = 1;   // rows of patches that are walked together, so that the running tiles share operands in L2
    Grouping grouping = Grouping::kNone;
    int groups = 1;
    int alignment = 1;

    [[nodiscard]] constexpr int cluster_size() const { return sharing == Sharing::kNone ? split : 2; }

    [[nodiscard]] constexpr bool may_share_a() const { return sharing == Sharing::kA || sharing == Sharing::kEither; }
    [[nodiscard]] constexpr bool may_share_b() const { return sharing == Sharing::kB || sharing == Sharing::kEither; }

    // A patch is what a cluster computes in one step: one tile, or two that share an operand.
    [[nodiscard]] constexpr int patch_m() const { return sharing == Sharing::kB ? 2 * tile_m : tile_m; }
    [[nodiscard]] constexpr int patch_n() const { return may_share_a() ? 2 * tile_n : tile_n; }
};

// A cluster's place in each round of the list of patches. A short patch recurs in that list with every column. If the
// places were fixed, some clusters could get all the short ones, end early, and drift out of the others' reach in L2.
class Seat {
public:
    constexpr explicit Seat(int cluster) : place_(cluster) {}

    // Moves on to the next round, and returns how far down the list that is.
    constexpr u32 advance(const ScheduleShape& shape) {
        const int moved = place_ + shape.shift < shape.clusters ? shape.shift : shape.shift - shape.clusters;
        place_ += moved;
        return shape.clusters + moved;
    }

private:
    int place_;
};

// If the last round of the list would leave at least half the clusters idle, two of them take each of its patches, and
// compute one piece each. That shortens the round, with no scratch and no change in any sum.
class LastRound {
public:
    constexpr LastRound(const ScheduleShape& shape, i64 patches) {
        if (shape.halves && patches < kNever) {
            const u32 rest = static_cast<u32>(patches) % shape.clusters;
            first_ = rest > 0 && 2 * rest <= static_cast<u32>(shape.clusters) ? patches - rest : kNever;
        }
    }

    [[nodiscard]] constexpr bool is_halved() const { return first_ != kNever; }

    // For a cluster that has come to this place in the list.
    [[nodiscard]] constexpr u32 patch_at(u32 place) const {
        return place > first_ ? first_ + (place - first_) / 2 : place;
    }
    [[nodiscard]] constexpr Part part_at(u32 place) const {
        if (!is_halved() || place < first_) {
            return Part::kWhole;
        }
        return (place - first_) % 2 == 0 ? Part::kFirstPiece : Part::kSecondPiece;
    }

private:
    static constexpr u32 kNever = ~0U;

    u32 first_ = kNever;
};

// A cluster's way down a list of `patches` patches.
class ListCursor {
public:
    constexpr ListCursor(const ScheduleShape& shape, i64 patches, int cluster)
        : last_round_(shape, patches), place_(cluster), seat_(cluster) {}

    [[nodiscard]] constexpr u32 patch() const { return last_round_.patch_at(place_); }
    [[nodiscard]] constexpr Part part() const { return last_round_.part_at(place_); }
    constexpr void advance(const ScheduleShape& shape) { place_ += seat_.advance(shape); }

private:
    LastRound last_round_;
    u32 place_;
    Seat seat_;
};

struct PatchPosition {
    int row;
    int column;
};

// Walks each band column by column. Odd bands run backwards, so they begin with the columns that L2 still holds.
constexpr PatchPosition locate_patch(u32 index, u32 rows, u32 columns, u32 band) {
    const u32 band_index = index / (band * columns);
    const u32 top = band_index * band;
    const u32 height = smaller(band, rows - top);
    const u32 within = index - top * columns;
    const u32 column = within / height;
    return {static_cast<int>(top + within % height),
            static_cast<int>(band_index % 2 == 0 ? column : columns - 1 - column)};
}

// Block `rank`'s tile of a patch, in a product with m rows.
constexpr Tile tile_at(const ScheduleShape& shape, int m, PatchPosition patch, int rank) {
    Tile tile;
    tile.row = patch.row * shape.patch_m() + (shape.sharing == Sharing::kB ? rank * shape.tile_m : 0);
    tile.column = patch.column * shape.patch_n() + (shape.may_share_a() ? rank * shape.tile_n : 0);
    tile.rows = larger(0, smaller(shape.tile_m, m - tile.row));
    tile.blocks = shape.k_blocks;
    return tile;
}

constexpr Tile tile_of_patch(const ScheduleShape& shape, int m, u32 index, int rank) {
    return tile_at(shape, m, locate_patch(index, ceil_div(m, shape.patch_m()), shape.patch_columns, shape.band), rank);
}

// A symmetric product's square tiles, on and below the diagonal. The triangle's upper rows are turned round to fill the
// gaps beside its lower ones, which makes a rectangle that can be walked in bands like any other.
struct Triangle {
    int side;  // in tiles

    [[nodiscard]] constexpr int rows() const { return side - side / 2; }
    [[nodiscard]] constexpr int columns() const { return side / 2 * 2 + 1; }
    [[nodiscard]] constexpr PatchPosition unfold(PatchPosition folded) const {
        const int lower_row = side / 2 + folded.row;
        if (folded.column <= lower_row) {
            return {lower_row, folded.column};
        }
        return {side / 2 - 1 - folded.row, columns() - 1 - folded.column};
    }
};

constexpr Tile tile_of_triangle(const ScheduleShape& shape, u32 index) {
    const Triangle triangle{ceil_div(shape.m, shape.tile_m)};
    const PatchPosition folded = locate_patch(index, triangle.rows(), triangle.columns(), shape.band);
    return tile_at(shape, shape.m, triangle.unfold(folded), 0);
}

// A cluster's place in one list that holds the same patches for each group in turn.
class GroupCursor {
public:
    constexpr explicit GroupCursor(int cluster) : patch_(cluster), seat_(cluster) {}

    // Must come before group() and patch() in each round. Returns false past the last group.
    constexpr bool find_group(const ScheduleShape& shape) {
        group_ += static_cast<int>(patch_ / shape.patches);
        patch_ %= shape.patches;
        return group_ < shape.groups;
    }

    [[nodiscard]] constexpr int group() const { return group_; }
    [[nodiscard]] constexpr u32 patch() const { return patch_; }
    constexpr void advance(const ScheduleShape& shape) { patch_ += seat_.advance(shape); }

private:
    int group_ = 0;
    u32 patch_;
    Seat seat_;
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
        const u32 patch = cursor_.patch();
        Tile tile = kSymmetric ? tile_of_triangle(shape_, patch) : tile_of_patch(shape_, shape_.m, patch, rank_);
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
        : shape_(shape), cursor_(shape, shape.patches, cluster), rank_(rank) {}

    constexpr Tile next() {
        const u32 patch = cursor_.patch();
        if (patch >= shape_.patches) {
            return {};
        }
        Tile tile = tile_of_patch(shape_, shape_.m, patch, rank_);
        tile.part = cursor_.part();
        cursor_.advance(shape_);
        if (shape_.split > 1) {
            tile.first_block = shape_.k_blocks * rank_ / shape_.split;
            tile.blocks = shape_.k_blocks * (rank_ + 1) / shape_.split - tile.first_block;
        }
        return tile;
    }

private:
    const ScheduleShape& shape_;
    ListCursor cursor_;
    int rank_;
};

}  // namespace gemmsmith
