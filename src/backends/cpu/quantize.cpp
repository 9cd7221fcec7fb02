// The quantiser, tile by tile as on the GPU, and the dequantiser of FP4.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "backends/cpu/matrix_io.h"
#include "backends/cpu/one_lane.h"
#include "backends/cpu/operations.h"
#include "backends/cpu/threads.h"
#include "kernels/common/ue8m0.h"
#include "kernels/generic/quantize/e2m1.h"

namespace gemmsmith::cpu {
namespace {

constexpr int kTileElements = kQuantizeTile * kQuantizeTile;

struct Tile {
    int matrix;
    Span rows;             // of the source and the plain result
    Span transposed_rows;  // longer, where a group is padded
    Span columns;
};

// Loads the tile's values, at a pitch of kQuantizeTile.
void load_tile(const Quantization& step, const Tile& tile, i64 first_column, float* values) {
    const int bytes = bytes_of(step.config.type);
    const Matrix source{.data = step.source.at(tile.matrix, 0, 0),
                        .dtype = step.config.type,
                        .row_stride = step.source.row_stride / bytes,
                        .column_stride = step.source.column_stride / bytes};
    load(source, {tile.rows.first, first_column, tile.rows.length, tile.columns.length}, values, kQuantizeTile, 1);
    std::fill(values + i64{tile.rows.length} * kQuantizeTile, values + i64{tile.transposed_rows.length} * kQuantizeTile,
              0);
}

float largest_magnitude(const float* values, i64 rows, i64 columns) {
    u32 magnitude = 0;  // magnitudes compare like their bits, and NaN is the largest
    for (i64 row = 0; row < rows; ++row) {
        for (i64 column = 0; column < columns; ++column) {
            magnitude = std::max(magnitude, bits_of_float(std::abs(values[row * kQuantizeTile + column])));
        }
    }
    return float_of_bits(magnitude);
}

// Returns the scale. E2M1 has no NaN, so a block whose scale is not finite gets zeros.
float quantize_fp4_block(const float* values, int count, u8* to, bool ue8m0) {
    const float scale = block_scale(largest_magnitude(values, 1, count), ue8m0, kLargestE2M1);
    const float factor = 1 / scale;
    for (int i = 0; i < count; i += 2) {
        to[i / 2] = factor > 0 ? static_cast<u8>(round_to_e2m1({values[i] * factor, values[i + 1] * factor})) : 0;
    }
    return scale;
}

void write_tile(const Quantization& step, const Tile& tile, Span rows, const float* values, ScaleSpan span,
                const QuantizeTarget& target) {
    if (span == ScaleSpan::kAbsent) {
        return;
    }
    const int height = span == ScaleSpan::kAlongRow ? 1 : step.config.block;
    const int width = span == ScaleSpan::kAlongColumn ? 1 : step.config.block;
    for (int i = 0; i < rows.length; i += height) {
        for (int j = 0; j < tile.columns.length; j += width) {
            const int row = rows.first + i;
            const int column = tile.columns.first + j;
            const float* first = values + i64{i} * kQuantizeTile + j;
            const int columns = std::min(width, tile.columns.length - j);
            u8* to = target.codes.at(tile.matrix, row, column / step.config.codes_per_byte());
            const float scale = step.config.is_fp4() ? quantize_fp4_block(first, columns, to, step.ue8m0)
                                                     : quantize_block(first, std::min(height, rows.length - i), columns,
                                                                      to, target.codes, step.ue8m0);
            if (step.packs_scales) {
                step.store_row_scale(tile.matrix, row, column / width, scale);
            } else {
                std::memcpy(target.scales.at(tile.matrix, row / height, column / width), &scale, sizeof(scale));
            }
        }
    }
}

// `values` has room for two tiles.
void quantize_tile(const Quantization& step, const Tile& tile, float* values) {
    load_tile(step, tile, tile.columns.first, values);
    if (step.config.swiglu) {
        float* ups = values + kTileElements;
        load_tile(step, tile, i64{step.columns} + tile.columns.first, ups);
        for (int first = 0; first < tile.rows.length * kQuantizeTile; first += kQuantizeTile) {
            for (int i = first; i < first + tile.columns.length; ++i) {
                values[i] = clamped_swiglu(values[i], ups[i], step.swiglu_limit);
            }
        }
    }
    write_tile(step, tile, tile.rows, values, step.config.plain, step.plain);
    write_tile(step, tile, tile.transposed_rows, values, step.config.transposed, step.transposed);
}

void dequantize_row(const Dequantization& step, int matrix, int row) {
    static constexpr auto kValues = [] {
        std::array<float, 16> values{};
        for (u32 code = 0; code < values.size(); ++code) {
            values.at(code) = value_of_e2m1(code);
        }
        return values;
    }();
    const int block = 1 << step.block_shift;
    const u8* from = step.codes.at(matrix, row, 0);
    auto* values = reinterpret_cast<float*>(step.values.at(matrix, row, 0));
    for (int first = 0; first < step.columns; first += block) {
        const u8* stored = step.scale_at(matrix, row, first);
        const float scale = step.scale_type == DType::kFP32 ? *reinterpret_cast<const float*>(stored)
                                                            : float_of_bits(unpacked_scale(*stored, 0));
        for (int column = first; column < std::min(first + block, step.columns); column += 2) {
            const u8 codes = from[column / 2 * step.codes.column_stride];
            values[column] = kValues[codes & 15] * scale;
            values[column + 1] = kValues[codes >> 4] * scale;
        }
    }
}

}  // namespace

float quantize_block(const float* values, i64 rows, i64 columns, u8* to, const MatrixView& codes, bool ue8m0) {
    const float scale = block_scale(largest_magnitude(values, rows, columns), ue8m0);
    const float factor = 1 / scale;
    const MatrixView block = codes;  // a copy, which the bytes stored below cannot alias
    for (i64 row = 0; row < rows; ++row) {
        for (i64 column = 0; column < columns; ++column) {
            to[row * block.row_stride + column * block.column_stride] =
                static_cast<u8>(round_to_e4m3(values[row * kQuantizeTile + column] * factor));
        }
    }
    return scale;
}

void run(const Quantization& step) {
    const RowGroups& groups = step.groups;
    for (int group = 0; group < groups.count; ++group) {
        groups.padded_lengths[group] = round_up(groups.rows_of<OneLane>(group, step.rows).length, kQuantizeTile);
    }
    const int threads = threads_for(2 * kDecodeCost * step.matrices * step.rows * step.columns);  // decode and encode
    std::vector<float> values(std::size_t{2} * kTileElements * threads);
    const int down = step.tiles_down(kQuantizeTile);
    const int across = step.tiles_across();
    const bool grouped = groups.padded_rows > 0;
    parallel_for(i64{step.matrices} * down * across, threads, [&](int worker, i64 task) {
        const i64 tile_row = task / across;
        const int index = static_cast<int>(tile_row % down);
        const Span padded{index * kQuantizeTile, kQuantizeTile};
        const Span rows = grouped ? groups.rows_of_tile<OneLane>(index, step.rows)
                                  : span_of_length(padded.first, kQuantizeTile, step.rows);
        quantize_tile(step,
                      {.matrix = static_cast<int>(tile_row / down),
                       .rows = rows,
                       .transposed_rows = grouped ? padded : rows,
                       .columns = span_of_length(task % across * kQuantizeTile, kQuantizeTile, step.columns)},
                      &values[std::size_t{2} * kTileElements * worker]);
    });
}

void run(const Dequantization& step) {
    const int threads = threads_for(kDecodeCost * step.matrices * step.rows * step.columns);
    const int down = step.tiles_down();
    parallel_for(i64{step.matrices} * down, threads, [&](int /*worker*/, i64 task) {
        const int first = static_cast<int>(task % down) * Dequantization::kTileRows;
        for (int row = first; row < std::min(first + Dequantization::kTileRows, step.rows); ++row) {
            dequantize_row(step, static_cast<int>(task / down), row);
        }
    });
}

void run(const TailClearing& clearing) {
    for (int row = clamp_to(*clearing.end, clearing.rows); row < clearing.rows; ++row) {
        std::memset(clearing.target.at(0, row, 0), 0, clearing.row_bytes);
    }
}

}  // namespace gemmsmith::cpu
