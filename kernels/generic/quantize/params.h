// Parameters of the quantiser, which writes a matrix in FP8, or its transpose, or both, in one pass, or a matrix in
// FP4. The CPU backend takes the same steps.
#pragma once

#include "kernels/common/fields.h"
#include "kernels/common/matrix_view.h"
#include "kernels/common/quantizing.h"
#include "kernels/common/schedule/group_schedules.h"
#include "kernels/common/schedule/grouping.h"
#include "kernels/generic/step_params.h"

namespace gemmsmith {

constexpr int kQuantizeTile = 128;  // rows and columns. Every scale block lies within one tile
constexpr int kQuantizeRun = 8;     // adjacent elements that a thread takes at once

// Which elements of the source share a scale.
enum class ScaleSpan : u8 { kAbsent, kAlongRow, kAlongColumn, kSquare };

struct QuantizeConfig {
    DType type = DType::kBF16;
    ScaleSpan plain = ScaleSpan::kAbsent;
    ScaleSpan transposed = ScaleSpan::kAbsent;  // kSquare in one result is kSquare or kAbsent in the other
    int block = kScaleBlock;                    // or kMxScaleBlock, but not for kSquare
    bool swiglu = false;                        // only where stays_in_rows()
    bool vectors = false;                       // every run of the source and of the plain result is whole and aligned
    bool short_tiles = false;                   // for lower latency; only where stays_in_rows()
    DType codes = DType::kE4M3;                 // or kE2M1, only where stays_in_rows()
    GEMMSMITH_FIELDS(type, plain, transposed, block, swiglu, vectors, short_tiles, codes)

    [[nodiscard]] constexpr bool is_fp4() const { return codes == DType::kE2M1; }
    [[nodiscard]] constexpr int codes_per_byte() const { return is_fp4() ? 2 : 1; }
    [[nodiscard]] constexpr float largest_code() const { return is_fp4() ? kLargestE2M1 : kLargestE4M3; }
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
        const bool is_heavy = bytes_of(type) == 4 || !vectors;  // needs more registers
        if (stays_in_rows()) {
            return is_heavy ? 4 : (is_fp4() ? 12 : 8);  // more CTAs gain FP4 4% on an H200, and slow FP8 down
        }
        if (is_heavy) {
            return 2;
        }
        return plain != ScaleSpan::kAbsent && transposed != ScaleSpan::kAbsent ? 3 : 4;
    }

    bool operator==(const QuantizeConfig&) const = default;
};

// Both are indexed like the source, so plain codes have a column stride of 1, and transposed codes a row stride of 1.
// A column of FP4 codes is a byte, which holds two.
struct QuantizeTarget {
    MatrixView codes;
    MatrixView scales;
};

// Consecutive groups of rows, with no alignment. Rows past the last end form one more group. In the transposed result
// each group starts a new tile, and spare rows and spare tiles are zeros.
struct RowGroups {
    const int* ends = nullptr;
    int* padded_lengths = nullptr;  // written: each group's rows in the transposed result
    int count = 0;
    int padded_rows = 0;  // of the transposed result; a multiple of kQuantizeTile

    template <typename Lanes>
    [[nodiscard]] constexpr Span rows_of(int group, int rows) const {
        const int previous_end = group == 0 ? 0 : Lanes::load(ends[group - 1]);
        return span_to_end(previous_end, group == count ? rows : Lanes::load(ends[group]), 1, rows);
    }

    // The source's rows that go into one row of tiles of the padded, transposed result.
    template <typename Lanes>
    [[nodiscard]] constexpr Span rows_of_tile(int tile_row, int rows) const {
        const Skipped skipped = Lanes::skip_within(count + 1, tile_row, [&](int group) {
            return static_cast<u32>(ceil_div(rows_of<Lanes>(group, rows).length, kQuantizeTile));
        });
        if (skipped.count > count) {
            return {};
        }
        const Span span = rows_of<Lanes>(skipped.count, rows);
        const int earlier = (tile_row - static_cast<int>(skipped.sum)) * kQuantizeTile;
        return {span.first + earlier, smaller(span.length - earlier, kQuantizeTile)};
    }
};

struct Quantization {
    QuantizeConfig config;
    MatrixView source;  // with SwiGLU, the gate's columns and then as many of up
    QuantizeTarget plain;
    QuantizeTarget transposed;
    int matrices = 1;
    int rows = 0;
    int columns = 0;
    float swiglu_limit = 0;
    bool ue8m0 = false;
    bool packs_scales = false;  // only where config.stays_in_rows()
    RowGroups groups;           // only for one matrix, plain along rows and transposed along columns
    // Triggers PDL before the wait. The next kernel may then start while the previous one still runs, and before its
    // own wait must read only what no kernel writes.
    bool pdl_trigger_early = false;

    [[nodiscard]] constexpr int tiles_across() const { return ceil_div(columns, kQuantizeTile); }
    [[nodiscard]] constexpr int tiles_down(int tile_rows) const {
        return ceil_div(groups.padded_rows > 0 ? groups.padded_rows : rows, tile_rows);
    }

    // Stores the scale of a block along a row. Packed scales pad the row's last word with scales of 1.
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
    Quantization step;
    u32 tiles_across;
    u32 tiles_down;
    u32 tiles;         // of all the matrices; below 2^31
    bool pdl_trigger;  // as in StepParams
};

// From FP4 to FP32: each value is multiplied by the scale of its block, which lies along a row.
struct Dequantization {
    static constexpr int kThreads = 256;
    static constexpr int kTileRows = 8;  // a tile is kQuantizeTile wide

    MatrixView codes;  // a column is a byte
    MatrixView scales;
    TypedView values;  // its column stride is 4, and `has_vectors` holds for every matrix
    DType scale_type;  // kFP32, kInt32 for packed UE8M0, or kUE8M0
    int block_shift;   // log2 of the columns in a block, and at least 2
    int matrices;
    int rows;
    int columns;

    [[nodiscard]] constexpr int tiles_across() const { return ceil_div(columns, kQuantizeTile); }
    [[nodiscard]] constexpr int tiles_down() const { return ceil_div(rows, kTileRows); }
    [[nodiscard]] constexpr i64 tiles() const { return i64{matrices} * tiles_down() * tiles_across(); }

    // The float or the UE8M0 byte that scales a value.
    [[nodiscard]] constexpr const u8* scale_at(int matrix, int row, int column) const {
        const int block = column >> block_shift;
        return scale_type == DType::kInt32 ? scales.at(matrix, row, block / 4) + block % 4
                                           : scales.at(matrix, row, block);
    }
};

// Zeroes the rows of a matrix from `*end` on.
struct TailClearing {
    MatrixView target;
    const int* end;
    int rows;
    i64 row_bytes;  // even, like the address and the row stride

    static constexpr int kThreads = 256;
};

}  // namespace gemmsmith
