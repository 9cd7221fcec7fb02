// One pass over a matrix that writes it in FP8, or its transpose, or both. The CPU and the kernels take the same job.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/quantizing.h"
#include "kernels/common/schedule/group_schedules.h"
#include "kernels/common/schedule/grouping.h"

namespace gemmsmith {

constexpr int kQuantizeTile = 128;  // rows and columns. Every block of a scale lies within one tile
constexpr int kQuantizeRun = 8;     // neighbouring elements that a thread takes at once

// Which elements of the source share a scale.
enum class ScaleSpan : u8 { kAbsent, kAlongRow, kAlongColumn, kSquare };

struct QuantizeConfig {
    DType type = DType::kBF16;
    ScaleSpan plain = ScaleSpan::kAbsent;
    ScaleSpan transposed = ScaleSpan::kAbsent;  // kSquare in one result is kSquare or kAbsent in the other
    int block = kScaleBlock;                    // or kMxScaleBlock, but not for kSquare
    bool swiglu = false;                        // only where stays_in_rows()
    bool vectors = false;      // every run of the source and of the straight result is whole and aligned
    bool short_tiles = false;  // for latency, where stays_in_rows()

    [[nodiscard]] constexpr bool has(ScaleSpan span) const { return plain == span || transposed == span; }
    [[nodiscard]] constexpr bool stays_in_rows() const {
        return plain == ScaleSpan::kAlongRow && transposed == ScaleSpan::kAbsent;
    }
    [[nodiscard]] constexpr int threads() const { return stays_in_rows() ? 128 : 256; }
    [[nodiscard]] constexpr int tile_rows() const {
        if (!stays_in_rows()) {
            return kQuantizeTile;
        }
        return short_tiles ? 8 : 32;
    }
    [[nodiscard]] constexpr int max_ctas_per_sm() const {
        const bool is_heavy = bytes_of(type) == 4 || !vectors;  // in registers
        if (stays_in_rows()) {
            return is_heavy ? 4 : 8;
        }
        if (is_heavy) {
            return 2;
        }
        return plain != ScaleSpan::kAbsent && transposed != ScaleSpan::kAbsent ? 3 : 4;
    }

    bool operator==(const QuantizeConfig&) const = default;
};

// Strides count bytes.
struct ByteMatrix {
    u8* data = nullptr;
    i64 group_stride = 0;
    i64 row_stride = 0;
    i64 column_stride = 0;

    [[nodiscard]] constexpr u8* at(int group, int row, int column) const {
        return data + group * group_stride + row * row_stride + column * column_stride;
    }
};

// Both are indexed as the source is. So straight codes have a column stride of 1, and turned codes a row stride of 1.
struct QuantizeTarget {
    ByteMatrix codes;
    ByteMatrix scales;
};

// Groups of rows that follow each other, with no alignment. Rows past the last end form one more. In the turned result
// each starts a new tile, whose spare rows are zeros, as are whole spare tiles.
struct RowGroups {
    const int* ends = nullptr;
    int* padded_lengths = nullptr;  // written: each group's rows in the turned result
    int count = 0;
    int padded_rows = 0;  // of the turned result; a multiple of kQuantizeTile

    template <typename Lanes>
    [[nodiscard]] constexpr Span rows_of(int group, int rows) const {
        const int previous_end = group == 0 ? 0 : Lanes::load(ends[group - 1]);
        return span_to_end(previous_end, group == count ? rows : Lanes::load(ends[group]), 1, rows);
    }

    // The source's rows in a band of the turned result's tiles.
    template <typename Lanes>
    [[nodiscard]] constexpr Span rows_in_raster_group(int band, int rows) const {
        const Skipped skipped = Lanes::skip_within(count + 1, band, [&](int group) {
            return static_cast<u32>(ceil_div(rows_of<Lanes>(group, rows).length, kQuantizeTile));
        });
        if (skipped.count > count) {
            return {};
        }
        const Span span = rows_of<Lanes>(skipped.count, rows);
        const int earlier = (band - static_cast<int>(skipped.sum)) * kQuantizeTile;
        return {span.first + earlier, smaller(span.length - earlier, kQuantizeTile)};
    }
};

struct QuantizeJob {
    QuantizeConfig config;
    ByteMatrix source;  // with SwiGLU, the gate's columns and then as many of up
    QuantizeTarget plain;
    QuantizeTarget transposed;
    int matrices = 1;
    int rows = 0;
    int columns = 0;
    float swiglu_limit = 0;
    bool ue8m0 = false;
    bool packs_scales = false;  // only where config.stays_in_rows()
    RowGroups groups;           // only for one matrix, straight along rows and turned along columns

    [[nodiscard]] constexpr int tiles_across() const { return ceil_div(columns, kQuantizeTile); }
    [[nodiscard]] constexpr int tiles_down(int tile_rows) const {
        return ceil_div(groups.padded_rows > 0 ? groups.padded_rows : rows, tile_rows);
    }

    // Stores the scale of a block along a row. Scales of 1 fill the row's last word, if they are packed.
    void store_row_scale(int matrix, int row, int block, float scale) const {
        if (!packs_scales) {
            *reinterpret_cast<float*>(plain.scales.at(matrix, row, block)) = scale;
            return;
        }
        u8* word = plain.scales.at(matrix, row, block / 4);
        word[block % 4] = static_cast<u8>(bits_of_float(scale) >> 23);
        for (int place = 1; place < 4; ++place) {
            if (place > block % 4 && (block + 1) * config.block >= columns) {
                word[place] = static_cast<u8>(bits_of_float(1) >> 23);
            }
        }
    }
};

struct QuantizeParams {
    QuantizeJob job;
    u32 tiles_across;
    u32 tiles_down;
    u32 tiles;  // of all the matrices; below 2^31
    bool pdl_trigger;
    bool
        pdl_trigger_early;  // before the previous kernel has finished, so the next may only read what none still writes
};

// Zeros for the rows of a matrix from `*end` on.
struct TailClearing {
    ByteMatrix target;
    const int* end;
    int rows;
    i64 row_bytes;  // even, like the address and the row stride
    bool pdl_trigger;

    static constexpr int kThreads = 256;
};

}  // namespace gemmsmith
