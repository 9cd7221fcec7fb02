// Schedules whose tiles depend on a layout in device memory. Whatever it holds, they stay inside the tensors, and the
// blocks of a cluster take the same steps.
//
// `Lanes` reads the layout with a whole warp on the GPU (kernels/ptx/lanes.cuh), and with a loop in the host's tests.
#pragma once

#include "kernels/common/k_groups.h"
#include "kernels/common/schedule.h"

namespace gemmsmith {

constexpr int kMaxGroupBand = 32;  // a row of tiles for each lane

// For a group number in each row. It cuts the tiles of a dense product wherever the number changes and drops the
// padding, so it is right for any layout, and loses nothing when the groups are aligned to the tiles.
template <typename Lanes>
class RowIndexSchedule {
public:
    constexpr RowIndexSchedule(const ScheduleShape& shape, const int* layout, int cluster, int rank)
        : shape_(shape), layout_(layout), index_(cluster), seat_(cluster), rank_(rank) {}

    constexpr Tile next() {
        while (true) {
            if (rest_.rows == 0) {
                rest_ = next_window();
            }
            if (!rest_.exists()) {
                return rest_;
            }
            const int* entries = layout_ + rest_.row;
            Tile tile = rest_;
            tile.group = Lanes::load(entries[0]);
            tile.rows =
                Lanes::count_leading(rest_.rows, [&](int row) { return Lanes::load(entries[row]) == tile.group; });
            rest_.row += tile.rows;
            rest_.rows -= tile.rows;
            if (tile.group >= 0 && tile.group < shape_.groups) {
                return tile;
            }
        }
    }

private:
    // A band also ends where the group changes. The tiles that read the same weights are then neighbours in the list,
    // and run at the same time, so those weights come from memory once.
    constexpr Tile next_window() {
        if (index_ >= shape_.patches) {
            return {};
        }
        const int row = static_cast<int>(index_ / shape_.patch_columns);
        int top = row / shape_.band * shape_.band;
        int end = smaller(top + shape_.band, ceil_div(shape_.m, shape_.tile_m));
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
        const u32 within = index_ - top * shape_.patch_columns;
        const u32 height = end - top;
        index_ += seat_.advance(shape_);
        return tile_at(shape_, shape_.m, {top + static_cast<int>(within % height), static_cast<int>(within / height)},
                       rank_);
    }

    const ScheduleShape& shape_;
    const int* layout_;
    u32 index_;
    Seat seat_;
    int rank_;
    Tile rest_;
};

struct Skipped {
    int count;
    u32 sum;
};

// For end offsets and masks. The groups' patches form one list, which the clusters take in turn.
template <typename Lanes>
class RowSpanSchedule {
public:
    constexpr RowSpanSchedule(const ScheduleShape& shape, const int* layout, int cluster, int rank)
        : shape_(shape), layout_(layout), index_(cluster), seat_(cluster), rank_(rank) {}

    constexpr Tile next() {
        const Skipped skipped = Lanes::skip_within(shape_.groups - group_, index_, [&](int ahead) {
            return static_cast<u32>(ceil_div(rows_of(group_ + ahead).length, shape_.patch_m())) * shape_.patch_columns;
        });
        group_ += skipped.count;
        index_ -= skipped.sum;
        if (group_ == shape_.groups) {
            return {};
        }
        const Span rows = rows_of(group_);
        Tile tile = tile_of_patch(shape_, rows.length, index_, rank_);
        tile.row += rows.first;
        tile.group = group_;
        index_ += seat_.advance(shape_);
        return tile;
    }

private:
    [[nodiscard]] constexpr Span rows_of(int group) const {
        const int value = Lanes::load(layout_[group]);
        if (shape_.grouping == Grouping::kMasked) {
            return {0, clamp_to(value, shape_.m)};
        }
        return span_to_end(group == 0 ? 0 : Lanes::load(layout_[group - 1]), value, shape_.alignment, shape_.m);
    }

    const ScheduleShape& shape_;
    const int* layout_;
    int group_ = 0;
    u32 index_;  // among the patches from group_ on
    Seat seat_;
    int rank_;
};

// For groups along K, which all have the same patches.
template <typename Lanes>
class KGroupSchedule {
public:
    constexpr KGroupSchedule(const ScheduleShape& shape, const KGroup* table, int block_elements, bool skips_empty,
                             int cluster, int rank)
        : shape_(shape),
          table_(table),
          block_elements_(block_elements),
          skips_empty_(skips_empty),
          index_(cluster),
          seat_(cluster),
          rank_(rank) {}

    constexpr Tile next() {
        while (true) {
            group_ += static_cast<int>(index_ / shape_.patches);
            index_ %= shape_.patches;
            if (group_ >= shape_.groups) {
                return {};
            }
            const KSpan span = Lanes::load(table_[group_].span);
            Tile tile = tile_of_patch(shape_, shape_.m, index_, rank_);
            tile.group = group_;
            tile.first_block = span.first_block;
            tile.blocks = ceil_div(span.length, block_elements_);
            index_ += seat_.advance(shape_);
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
    int group_ = 0;
    u32 index_;
    Seat seat_;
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
