// Parameters of the kernels that convert scales between layouts, and of the one that expands FP4. The CPU backend takes
// ScaleConversion and GroupPacking too.
#pragma once

#include "kernels/common/matrix_view.h"
#include "kernels/common/ue8m0.h"
#include "kernels/generic/step_params.h"

namespace gemmsmith {

constexpr int kScaleThreadBits = 8;
constexpr int kScaleThreads = 1 << kScaleThreadBits;
constexpr int kScaleCtasPerSm = 4;

// Rows run along M or N, and columns along K. Any strides work, but the kernels write whole sectors only when the
// target is MN-major.
struct ScaleCopy {
    MatrixView source;
    MatrixView target;  // of floats or packed words
    int groups = 0;
    int rows = 0;
    int source_columns = 0;
    int target_columns = 0;
};

// Groups of rows given by their end offsets, as for Grouping::kRowEnds.
struct RowEnds {
    const int* layout = nullptr;
    int count = 0;
    int alignment = 1;

    // Whether a group holds the row. With decreasing ends the answer is arbitrary, but reads stay inside the layout.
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

// Converts floats or UE8M0 bytes into floats or packed words. The unused bytes of a word become 0.
struct ScaleConversion {
    ScaleCopy copy;
    bool from_bytes = false;
    bool packs = false;
    bool clears_gaps = false;  // while packing, rows outside the groups of `row_ends` become 0
    RowEnds row_ends;
};

// Packs one matrix of floats, starting a new word for each group along K. Spare words become 0.
struct GroupPacking {
    ScaleCopy copy;
    BlockGroups groups;
};

// Unpacks the scales of both operands of a GEMM. A block whose word is past the source's last becomes NaN.
struct Unpacking {
    ScaleCopy a;  // has no groups if a's scales are not packed
    ScaleCopy b;
    BlockGroups groups;
};

// Turns each byte of FP4 into two of E4M3, which is exact.
struct Fp4Expansion {
    static constexpr int kChunk = 8;  // bytes of the source that a thread takes at a time

    MatrixView source;  // its column stride is 1
    int groups = 0;
    int rows = 0;
    int row_bytes = 0;
    u8* target = nullptr;  // every group's rows, one after another, each padded to whole chunks

    [[nodiscard]] constexpr int chunks_in_row() const { return ceil_div(row_bytes, kChunk); }
    [[nodiscard]] constexpr i64 chunks() const { return i64{groups} * rows * chunks_in_row(); }
    [[nodiscard]] constexpr i64 pitch() const { return i64{2} * kChunk * chunks_in_row(); }
};

// The elements of a tile that one thread takes. They lie in one row or one column, so each address costs one addition.
struct ScaleWalk {
    int row;  // of the first element
    int column;
    int step_bits;
    bool steps_down;  // to later rows of one column; otherwise to later columns of one row

    [[nodiscard]] constexpr int step() const { return 1 << step_bits; }

    template <typename Stride>
    [[nodiscard]] constexpr Stride stride(Stride row_stride, Stride column_stride) const {
        return (steps_down ? row_stride : column_stride) * step();
    }

    // How many of the thread's elements lie within this many rows and columns.
    [[nodiscard]] constexpr int steps_within(int rows, int columns) const {
        const int ahead = steps_down ? rows - row : columns - column;
        return row < rows && column < columns ? (ahead + step() - 1) >> step_bits : 0;
    }
};

// The tile of floats that a CTA of a ScaleConversion stages in shared memory, column-major.
struct ScaleTile {
    static constexpr int kElementBits = 12;
    static constexpr int kElements = 1 << kElementBits;
    static constexpr int kLeastColumnBits = 2;  // a tile holds whole words
    static constexpr int kMostColumnBits = 6;
    static constexpr int kMostRows = kElements >> kLeastColumnBits;
    static constexpr int kPaddedElements = kElements + (1 << kMostColumnBits);

    int column_bits = kLeastColumnBits;
    bool reads_down = false;  // adjacent threads read adjacent rows, not columns

    [[nodiscard]] constexpr int columns() const { return 1 << column_bits; }
    [[nodiscard]] constexpr int rows() const { return kElements >> column_bits; }
    [[nodiscard]] constexpr i64 count(const ScaleCopy& copy) const {
        return i64{copy.groups} * ceil_div(copy.rows, rows()) * ceil_div(copy.source_columns, columns());
    }

    // The walks of a CTA's threads together cover the tile's rows and `1 << width_bits` columns.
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

    // Elements between columns. The padding puts a warp's 32 elements in different banks, in either direction.
    [[nodiscard]] constexpr int pitch() const { return rows() + larger(32 >> column_bits, 1); }
};

// In a ScaleConversion from bytes, a thread takes a run of this many words of one row: a sector of the source.
constexpr int kByteRunWords = 8;

constexpr int byte_runs_in_row(const ScaleCopy& copy) {
    return ceil_div(copy.source_columns, kByteRunWords * kScalesPerWord);
}

constexpr i64 byte_runs(const ScaleCopy& copy) {
    return i64{copy.groups} * byte_runs_in_row(copy) * copy.rows;
}

// In GroupPacking and Unpacking, a warp takes a run of this many rows of one column of words.
constexpr int kScaleRunRows = 256;

constexpr i64 scale_runs(const ScaleCopy& copy, int words) {
    return i64{copy.groups} * words * ceil_div(copy.rows, kScaleRunRows);
}

// The columns of words that may hold a block of the target.
constexpr int words_to_unpack(const ScaleCopy& copy, const BlockGroups& groups) {
    return static_cast<int>(most_words(copy.target_columns, groups.count));
}

// A ScaleConversion from floats, as its kernel takes it.
struct TiledConversion {
    ScaleConversion conversion;
    ScaleTile tile;
};

}  // namespace gemmsmith
