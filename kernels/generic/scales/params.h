// What the kernels that move scales between layouts are given. The CPU backend takes the same descriptions.
#pragma once

#include "kernels/common/ue8m0.h"

namespace gemmsmith {

constexpr int kScaleThreadBits = 8;
constexpr int kScaleThreads = 1 << kScaleThreadBits;
constexpr int kScaleCtasPerSm = 4;

// Floats, or packed words, by their bits. Rows run along M or N, and columns along K. Strides count elements.
struct ScaleMatrix {
    u32* data = nullptr;
    i64 group_stride = 0;
    i64 row_stride = 0;
    i64 column_stride = 0;
    int columns = 0;

    [[nodiscard]] constexpr u32* at(int group, int row, int column) const {
        return data + group * group_stride + row * row_stride + column * column_stride;
    }
};

// Any strides are right. The kernels write whole sectors when the target's row stride is 1.
struct ScaleCopy {
    ScaleMatrix source;
    ScaleMatrix target;
    int groups = 0;
    int rows = 0;
};

// Groups of rows by their end offsets, as for Grouping::kRowEnds.
struct RowEnds {
    const int* layout = nullptr;
    int count = 0;
    int alignment = 1;

    // Ends that fall give some answer, from entries inside the layout.
    template <typename Lanes>
    [[nodiscard]] constexpr bool holds(int row, int rows) const {
        int ended = 0;  // groups that end at or before the row
        int previous_end = 0;
        for (int limit = count; ended < limit;) {
            const int middle = ended + (limit - ended) / 2;
            if (const int end = Lanes::load(layout[middle]); end <= row) {
                ended = middle + 1;
                previous_end = end;
            } else {
                limit = middle;
            }
        }
        return ended < count && row >= aligned_end(previous_end, alignment, rows);
    }
};

// Copies floats, or packs them.
struct ScaleConversion {
    ScaleCopy copy;
    bool packs = false;
    bool clears_gaps = false;  // while packing, rows outside `row_ends` become 0
    RowEnds row_ends;
};

// Packs one matrix of floats group by group. Spare words become 0.
struct GroupPacking {
    ScaleCopy copy;
    BlockGroups groups;
};

// Unpacks the scales of a product. A block whose word is past the source's last becomes NaN.
struct Unpacking {
    ScaleCopy a;  // with no groups if its scales are not packed
    ScaleCopy b;
    BlockGroups groups;
};

// The elements of a tile that one thread takes. They lie on a straight line, so each address is one addition away.
struct ScaleWalk {
    int row;  // of the first
    int column;
    int step_bits;
    bool steps_down;  // to later rows of one column; or else to later columns of one row

    [[nodiscard]] constexpr int step() const { return 1 << step_bits; }

    template <typename Stride>
    [[nodiscard]] constexpr Stride stride(Stride row_stride, Stride column_stride) const {
        return (steps_down ? row_stride : column_stride) * step();
    }

    // How many steps it takes to leave this many rows and columns.
    [[nodiscard]] constexpr int steps_within(int rows, int columns) const {
        const int ahead = steps_down ? rows - row : columns - column;
        return row < rows && column < columns ? (ahead + step() - 1) >> step_bits : 0;
    }
};

// The part of a conversion's source that a block holds in shared memory, column after column.
struct ScaleTile {
    static constexpr int kElementBits = 12;
    static constexpr int kElements = 1 << kElementBits;
    static constexpr int kLeastColumnBits = 2;  // a tile holds whole words
    static constexpr int kMostColumnBits = 6;
    static constexpr int kMostRows = kElements >> kLeastColumnBits;
    static constexpr int kPaddedElements = kElements + (1 << kMostColumnBits);

    int column_bits = kLeastColumnBits;
    bool reads_down = false;  // neighbouring threads read neighbouring rows, not columns

    [[nodiscard]] constexpr int columns() const { return 1 << column_bits; }
    [[nodiscard]] constexpr int rows() const { return kElements >> column_bits; }
    [[nodiscard]] constexpr i64 count(const ScaleCopy& copy) const {
        return i64{copy.groups} * ceil_div(copy.rows, rows()) * ceil_div(copy.source.columns, columns());
    }

    // The walks of a block's threads together cover the tile's rows and `1 << width_bits` columns.
    [[nodiscard]] constexpr ScaleWalk down(int thread, int width_bits) const {
        const int row_bits = kElementBits - column_bits;
        const bool tall = row_bits > kScaleThreadBits;
        const int lane_bits = tall ? kScaleThreadBits - width_bits : row_bits;  // of the threads that share a column
        return {.row = thread & ((1 << lane_bits) - 1),
                .column = thread >> lane_bits,
                .step_bits = tall ? lane_bits : kScaleThreadBits - row_bits,
                .steps_down = tall};
    }
    [[nodiscard]] constexpr ScaleWalk across(int thread) const {
        return {.row = thread >> column_bits,
                .column = thread & (columns() - 1),
                .step_bits = kScaleThreadBits - column_bits,
                .steps_down = true};
    }
    [[nodiscard]] constexpr ScaleWalk reading(int thread) const {
        return reads_down ? down(thread, column_bits) : across(thread);
    }

    // Between its columns. The padding puts the 32 elements of a warp in different banks, in either direction.
    [[nodiscard]] constexpr int pitch() const { return rows() + larger(32 >> column_bits, 1); }
};

// The other two kernels give each warp a run of this many rows of one column of words at a time.
constexpr int kScaleRunRows = 256;

constexpr i64 scale_runs(const ScaleCopy& copy, int words) {
    return i64{copy.groups} * words * ceil_div(copy.rows, kScaleRunRows);
}

// The columns of words that may hold a block of the target.
constexpr int words_to_unpack(const ScaleCopy& copy, const BlockGroups& groups) {
    return static_cast<int>(most_words(copy.target.columns, groups.count));
}

// In each, `pdl_trigger` is as in GemmParams.
struct ScaleConversionParams {
    ScaleConversion conversion;
    ScaleTile tile;
    bool pdl_trigger;
};

struct GroupPackingParams {
    GroupPacking packing;
    bool pdl_trigger;
};

struct UnpackingParams {
    Unpacking unpacking;
    bool pdl_trigger;
};

}  // namespace gemmsmith
