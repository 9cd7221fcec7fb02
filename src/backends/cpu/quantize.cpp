// The quantiser, tile by tile as on the GPU.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "backends/cpu/matrix_io.h"
#include "backends/cpu/one_lane.h"
#include "backends/cpu/operations.h"
#include "backends/cpu/threads.h"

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
            const float scale = quantize_block(values + i64{i} * kQuantizeTile + j, std::min(height, rows.length - i),
                                               std::min(width, tile.columns.length - j),
                                               target.codes.at(tile.matrix, row, column), target.codes, step.ue8m0);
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

}  // namespace

float quantize_block(const float* values, i64 rows, i64 columns, u8* to, const MatrixView& codes, bool ue8m0) {
    u32 magnitude = 0;  // magnitudes compare like their bits, and NaN is the largest
    for (i64 row = 0; row < rows; ++row) {
        for (i64 column = 0; column < columns; ++column) {
            magnitude = std::max(magnitude, bits_of_float(std::abs(values[row * kQuantizeTile + column])));
        }
    }
    const float scale = block_scale(float_of_bits(magnitude), ue8m0);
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

void run(const TailClearing& clearing) {
    for (int row = clamp_to(*clearing.end, clearing.rows); row < clearing.rows; ++row) {
        std::memset(clearing.target.at(0, row, 0), 0, clearing.row_bytes);
    }
}

}  // namespace gemmsmith::cpu
