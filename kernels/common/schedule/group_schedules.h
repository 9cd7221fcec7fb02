// Tile schedulers that depend on a group layout in GPU memory. Whatever it holds, they stay inside the tensors, and the
// CTAs of a cluster take the same number of steps.
//
// `Lanes` reads the layout with a whole warp on the GPU (kernels/ptx/lanes.cuh), and with a loop in the host's tests.
#pragma once

#include "kernels/common/schedule/k_groups.h"
#include "kernels/common/schedule/schedule.h"

namespace gemmsmith {

constexpr int kMaxRasterGroup = 32;  // a row of tiles for each lane

// With Multicast::kEither, two cluster tiles of a group that lie one above the other make a square of four tiles. Each
// cluster then takes a column of the square, and multicasts b. `lower` is 0 for the upper cluster tile, and else 1.
constexpr Tile stacked_tile(const ScheduleShape& shape, int m, ClusterTilePosition cluster_tile, int lower, int rank) {
    Tile tile = tile_at(shape, m, {cluster_tile.row - lower + rank, cluster_tile.column}, lower);
    tile.stacked = true;
    return tile;
}

// Whether both CTAs of the cluster are past the last column.
constexpr bool is_needless(const Tile& tile, const ScheduleShape& shape) {
    return tile.stacked && tile.column >= shape.n;
}

// For a group number in each row. It takes the tiles of a dense GEMM, cuts each into runs of rows of one group, and
// drops the padding. So it is right for any layout, and loses nothing when the groups are aligned to the tiles.
template <typename Lanes, typename Counter = NoCounter>
class RowIndexSchedule {
public:
    constexpr RowIndexSchedule(const ScheduleShape& shape, const int* layout, int cluster, int rank,
                               Counter counter = {})
        : shape_(shape), layout_(layout), cursor_(shape, shape.cluster_tiles, cluster, counter), rank_(rank) {}

    constexpr Tile next() {
        while (true) {
            Tile stacked;
            if (rest_.rows == 0) {
                const u32 index = cursor_.next(shape_);
                if (index >= shape_.cluster_tiles) {
                    return {};
                }
                stacked = open_dense_tile(index);
            }
            Tile tile = first_run(rest_);
            rest_.row += tile.rows;
            rest_.rows -= tile.rows;
            if (stacked.exists()) {
                tile = first_run(stacked);
            }
            tile.part = rest_.part;
            if (tile.group >= 0 && tile.group < shape_.groups && !is_needless(tile, shape_)) {
                return tile;
            }
        }
    }

private:
    [[nodiscard]] constexpr Tile first_run(Tile tile) const {
        const int* entries = layout_ + tile.row;
        tile.group = Lanes::load(entries[0]);
        tile.rows = Lanes::count_leading(tile.rows, [&](int row) { return Lanes::load(entries[row]) == tile.group; });
        return tile;
    }

    // The rows of dense tiles in the raster group of this one. A raster group also ends where the expert changes. Tiles
    // that read the same weights then run in the same wave, so those weights come from memory once.
    [[nodiscard]] constexpr Span raster_group_around(int row) const {
        int top = row / shape_.raster_group * shape_.raster_group;
        int end = smaller(top + shape_.raster_group, ceil_div(shape_.m, shape_.tile_m));
        if (end - top > 1) {
            // NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): rows fit in 32 bits
            const int* firsts = layout_ + top * shape_.tile_m;
            const u32 changes = Lanes::mask(end - top - 1, [&](int ahead) {
                return Lanes::load(firsts[ahead * shape_.tile_m]) != Lanes::load(firsts[(ahead + 1) * shape_.tile_m]);
            });
            // NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
            const u32 above = changes & ((1U << (row - top)) - 1);
            end = changes == above ? end : top + Lanes::lowest_bit(changes - above) + 1;
            top += above == 0 ? 0 : Lanes::highest_bit(above) + 1;
        }
        return {top, end - top};
    }

    // The dense tiles of a raster group begin with the same expert, so their first runs can be stacked. If they are,
    // this returns the tile whose first run replaces that of the opened one.
    constexpr Tile open_dense_tile(u32 index) {
        const Span raster_group = raster_group_around(static_cast<int>(index / shape_.cluster_tile_columns));
        const u32 within = index - raster_group.first * shape_.cluster_tile_columns;
        const int depth = static_cast<int>(within % raster_group.length);
        const ClusterTilePosition cluster_tile{raster_group.first + depth,
                                               static_cast<int>(within / raster_group.length)};
        rest_ = tile_at(shape_, shape_.m, cluster_tile, rank_);
        rest_.part = cursor_.part();
        const bool stacks = shape_.multicast == Multicast::kEither && (depth | 1) < raster_group.length;
        return stacks ? stacked_tile(shape_, shape_.m, cluster_tile, depth % 2, rank_) : Tile{};
    }

    const ScheduleShape& shape_;
    const int* layout_;
    ListCursor<Counter> cursor_;
    int rank_;
    Tile rest_;  // the rows of the open dense tile that are still to be handed out
};

struct Skipped {
    int count;
    u32 sum;
};

// For end offsets and masks.
template <typename Lanes>
constexpr Span rows_of_group(const ScheduleShape& shape, const int* layout, int group) {
    const int value = Lanes::load(layout[group]);
    if (shape.grouping == Grouping::kMasked) {
        return {0, clamp_to(value, shape.m)};
    }
    return span_to_end(group == 0 ? 0 : Lanes::load(layout[group - 1]), value, shape.alignment, shape.m);
}

// The tile that CTA `rank` computes of a cluster tile, in a group that is `height` cluster tiles high.
constexpr Tile tile_in_span(const ScheduleShape& shape, Span rows, int height, ClusterTilePosition cluster_tile,
                            int rank) {
    const bool stacks = shape.multicast == Multicast::kEither && (cluster_tile.row | 1) < height;
    Tile tile = stacks ? stacked_tile(shape, rows.length, cluster_tile, cluster_tile.row % 2, rank)
                       : tile_at(shape, rows.length, cluster_tile, rank);
    tile.row += rows.first;
    return tile;
}

// For end offsets and masks. The groups' cluster tiles form one list, which the clusters take in turn.
template <typename Lanes>
class RowSpanSchedule {
public:
    constexpr RowSpanSchedule(const ScheduleShape& shape, const int* layout, int cluster, int rank)
        : shape_(shape),
          layout_(layout),
          cursor_(shape, shape.splits_tail ? count_cluster_tiles() : 0, cluster, {}),
          rank_(rank) {}

    constexpr Tile next() {
        while (true) {
            const Tile tile = next_of_list();
            if (!is_needless(tile, shape_)) {
                return tile;
            }
        }
    }

private:
    constexpr Tile next_of_list() {
        const u32 index = cursor_.next(shape_);
        const Skipped skipped = Lanes::skip_within(shape_.groups - group_, index - earlier_cluster_tiles_,
                                                   [&](int ahead) { return cluster_tiles_of(group_ + ahead); });
        group_ += skipped.count;
        earlier_cluster_tiles_ += skipped.sum;
        if (group_ == shape_.groups) {
            return {};
        }
        const Span rows = rows_of(group_);
        const int cluster_tile_rows = ceil_div(rows.length, shape_.cluster_tile_m());
        const ClusterTilePosition cluster_tile = locate_cluster_tile(index - earlier_cluster_tiles_, cluster_tile_rows,
                                                                     shape_.cluster_tile_columns, shape_.raster_group);
        Tile tile = tile_in_span(shape_, rows, cluster_tile_rows, cluster_tile, rank_);
        tile.group = group_;
        tile.part = cursor_.part();
        return tile;
    }

    [[nodiscard]] constexpr Span rows_of(int group) const { return rows_of_group<Lanes>(shape_, layout_, group); }

    [[nodiscard]] constexpr u32 cluster_tiles_of(int group) const {
        return static_cast<u32>(ceil_div(rows_of(group).length, shape_.cluster_tile_m())) * shape_.cluster_tile_columns;
    }

    [[nodiscard]] constexpr i64 count_cluster_tiles() const {
        return Lanes::sum(shape_.groups, [&](int group) { return cluster_tiles_of(group); });
    }

    const ScheduleShape& shape_;
    const int* layout_;
    ListCursor<NoCounter> cursor_;
    int group_ = 0;
    u32 earlier_cluster_tiles_ = 0;  // of the groups before group_. It may wrap around, like the cursor
    int rank_;
};

// For groups along K, which all have the same cluster tiles.
template <typename Lanes, typename Counter = NoCounter>
class KGroupSchedule {
public:
    constexpr KGroupSchedule(const ScheduleShape& shape, const KGroup* table, int block_elements, bool skips_empty,
                             int cluster, int rank, Counter counter = {})
        : shape_(shape),
          table_(table),
          block_elements_(block_elements),
          skips_empty_(skips_empty),
          cursor_(cluster, counter),
          rank_(rank) {}

    constexpr Tile next() {
        while (true) {
            if (!cursor_.next(shape_)) {
                return {};
            }
            const KSpan span = Lanes::load(table_[cursor_.group()].span);
            Tile tile = tile_of_cta(shape_, shape_.m, cursor_.cluster_tile(), rank_);
            tile.group = cursor_.group();
            tile.first_block = span.first_block;
            tile.blocks = ceil_div(span.length, block_elements_);
            if (tile.blocks > 0 || !skips_empty_) {
                return tile;
            }
        }
    }

private:
    const ScheduleShape& shape_;
    const KGroup* table_;
    int block_elements_;
    bool skips_empty_;  // d is c, so an empty group's d is right already
    GroupCursor<Counter> cursor_;
    int rank_;
};

// Whether a row of a contiguous layout is padding, which gets zeros.
template <typename Lanes>
constexpr bool is_padding(const ScheduleShape& shape, const int* layout, int row) {
    if (shape.grouping == Grouping::kRowIndices) {
        const int group = Lanes::load(layout[row]);
        return group < 0 || group >= shape.groups;
    }
    // Finds the last end that is not after the row.
    int end = 0;
    int low = 0;
    int high = shape.groups;
    while (low < high) {
        const int middle = (low + high) / 2;
        const int value = Lanes::load(layout[middle]);
        if (value <= row) {
            end = value;
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return row < aligned_end(end, shape.alignment, shape.m);
}

}  // namespace gemmsmith
