// What the kernels that move scales between layouts are given. The CPU backend takes the same descriptions.
#pragma once

#include "kernels/common/ue8m0.h"

namespace gemmsmith {

constexpr int kScaleThreads = 256;
constexpr int kScaleBlocksPerSm = 4;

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

// The part of a conversion's source that a block holds in shared memory, column after column.
struct ScaleTile {
    static constexpr int kElementBits = 12;
    static constexpr int kElements = 1 << kElementBits;
    static constexpr int kLeastColumnBits = 2;  // a tile holds whole words
    static constexpr int kMostColumnBits = 6;
    static constexpr int kMostRows = kElements >> kLeastColumnBits;
    static constexpr int kPaddedElements = kElements + (1 << kMostColumnBits);

    struct Place {
        int row;
        int column;
    };

    int column_bits = kLeastColumnBits;
    bool reads_down = false;  // neighbouring threads read neighbouring rows, not columns

    [[nodiscard]] constexpr int columns() const { return 1 << column_bits; }
    [[nodiscard]] constexpr int rows() const { return kElements >> column_bits; }
    [[nodiscard]] constexpr i64 count(const ScaleCopy& copy) const {
        return i64{copy.groups} * ceil_div(copy.rows, rows()) * ceil_div(copy.source.columns, columns());
    }

    [[nodiscard]] constexpr Place down(int index) const {
        return {.row = index & (rows() - 1), .column = index >> (kElementBits - column_bits)};
    }
    [[nodiscard]] constexpr Place across(int index) const {
        return {.row = index >> column_bits, .column = index & (columns() - 1)};
    }
    [[nodiscard]] constexpr Place read(int index) const { return reads_down ? down(index) : across(index); }

    // The padding puts the 32 elements of a warp in different banks, in either direction.
    [[nodiscard]] constexpr int offset(Place place) const {
        return place.column * (rows() + larger(32 >> column_bits, 1)) + place.row;
    }
};

// The other two kernels give each warp a run of this many rows of one column of words at a time.
constexpr int kScaleRunRows = 128;

constexpr i64 scale_runs(const ScaleCopy& copy, int words) {
    return i64{copy.groups} * words * ceil_div(copy.rows, kScaleRunRows);
}

// The columns of words that may hold a block of the target.
constexpr int words_to_unpack(const ScaleCopy& copy, const BlockGroups& groups) {
    return static_cast<int>(most_words(copy.target.columns, groups.count));
}

// In each, `invites_next` is as in GemmParams.
struct ScaleConversionParams {
    ScaleConversion conversion;
    ScaleTile tile;
    bool invites_next;
};

struct GroupPackingParams {
    GroupPacking packing;
    bool invites_next;
};

struct UnpackingParams {
    Unpacking unpacking;
    bool invites_next;
};

}  // namespace gemmsmith
