// Quantises tiles of 128 x 128 into the plain result, the transposed one or both, reading the source once.
//
// Each of 256 threads holds a fragment of 8 x 8 in registers, and writes the largest magnitudes of its rows and columns
// to shared memory. After a barrier, half of the threads compute the rows' scales and half the columns'. After another,
// every thread encodes its fragment. Transposed codes then pass through shared memory, so that their stores coalesce.
#pragma once

#include "kernels/generic/quantize/runs.cuh"
#include "kernels/ptx/lanes.cuh"

namespace gemmsmith::generic {

constexpr int kFragmentsAcross = kQuantizeTile / kQuantizeRun;

struct QuantizedTile {
    int matrix;
    int row;  // of the source and the plain result
    int rows;
    int transposed_row;
    int transposed_rows;
    int column;
    int columns;
};

template <const QuantizeConfig& config>
class TileQuantizer {
public:
    DEVICE_INLINE TileQuantizer(const Quantization& step, const QuantizedTile& tile) : step_(step), tile_(tile) {}

    DEVICE_INLINE void run() {
        __shared__ Shared shared;
        load_fragment();
        share_magnitudes(shared);
        __syncthreads();
        if constexpr (config.has(ScaleSpan::kSquare)) {
            find_square_scale(shared);
        } else {
            find_line_scales<ScaleSpan::kAlongRow>(shared);
            find_line_scales<ScaleSpan::kAlongColumn>(shared);
        }
        __syncthreads();
        encode_fragment(shared);
        if constexpr (config.transposed != ScaleSpan::kAbsent) {
            __syncthreads();
            store_transposed(shared);
        }
    }

private:
    static constexpr int kBlocks = kQuantizeTile / config.block;  // in a row or a column
    static constexpr int kFragmentsPerBlock = config.block / kQuantizeRun;
    static constexpr int kWarps = config.threads() / 32;
    static constexpr int kRows = 0;
    static constexpr int kColumns = 1;

    struct alignas(16) Shared {
        float magnitudes[2][kFragmentsAcross][kQuantizeTile + 4];  // the padding spreads a warp's stores over the banks
        float factors[2][kBlocks][kQuantizeTile];
        uint2 codes[config.transposed == ScaleSpan::kAbsent ? 1 : kQuantizeTile][kFragmentsAcross];
    };

    DEVICE_INLINE static int thread() { return static_cast<int>(threadIdx.x); }
    DEVICE_INLINE static int down() { return static_cast<int>(threadIdx.x / kFragmentsAcross); }
    DEVICE_INLINE static int across() { return static_cast<int>(threadIdx.x % kFragmentsAcross); }

    [[nodiscard]] DEVICE_INLINE int count_in(int row) const {
        return down() * kQuantizeRun + row < tile_.rows ? tile_.columns - across() * kQuantizeRun : 0;
    }

    DEVICE_INLINE void load_fragment() {
        const MatrixView& source = step_.source;
        const u8* from =
            source.at(tile_.matrix, tile_.row + down() * kQuantizeRun, tile_.column + across() * kQuantizeRun);
#pragma unroll
        for (int row = 0; row < kQuantizeRun; ++row) {
            fragment_[row].template load<config.vectors>(from, source.column_stride, count_in(row));
            from += source.row_stride;
        }
    }

    DEVICE_INLINE void share_magnitudes(Shared& shared) const {
        Run<config.type> columns;
#pragma unroll
        for (int row = 0; row < kQuantizeRun; ++row) {
            const Run<config.type> magnitudes = fragment_[row].magnitudes();
            columns.raise_to(magnitudes);
            if constexpr (config.has(ScaleSpan::kAlongRow)) {
                shared.magnitudes[kRows][across()][down() * kQuantizeRun + row] = magnitudes.largest();
            }
        }
        if constexpr (config.has(ScaleSpan::kAlongColumn)) {
#pragma unroll
            for (int column = 0; column < kQuantizeRun; ++column) {
                shared.magnitudes[kColumns][down()][across() * kQuantizeRun + column] = columns[column];
            }
        }
        if constexpr (config.has(ScaleSpan::kSquare)) {
            // Magnitudes compare like their bits, and NaN is the largest.
            const u32 bits = __reduce_max_sync(kAllLanes, __float_as_uint(columns.largest()));
            if (lane_index() == 0) {
                shared.magnitudes[0][0][thread() / 32] = __uint_as_float(bits);
            }
        }
    }

    DEVICE_INLINE void store_scale(const QuantizeTarget& target, int row, int column, float scale) const {
        *reinterpret_cast<float*>(target.scales.at(tile_.matrix, row, column)) = scale;
    }

    DEVICE_INLINE void find_square_scale(Shared& shared) const {
        if (thread() != 0) {
            return;
        }
        float magnitude = 0;
#pragma unroll
        for (int warp = 0; warp < kWarps; ++warp) {
            magnitude = ptx::max_or_nan(magnitude, shared.magnitudes[0][0][warp]);
        }
        const float scale = block_scale(magnitude, step_.ue8m0);
        shared.factors[0][0][0] = 1 / scale;
        if constexpr (config.plain != ScaleSpan::kAbsent) {
            store_scale(step_.plain, tile_.row / kQuantizeTile, tile_.column / kQuantizeTile, scale);
        }
        if constexpr (config.transposed != ScaleSpan::kAbsent) {
            store_scale(step_.transposed, tile_.row / kQuantizeTile, tile_.column / kQuantizeTile, scale);
        }
    }

    template <ScaleSpan kSpan>
    DEVICE_INLINE void find_line_scales(Shared& shared) const {
        constexpr int kSide = kSpan == ScaleSpan::kAlongRow ? kRows : kColumns;
        if (!config.has(kSpan) || thread() / kQuantizeTile != kSide) {
            return;
        }
        const int line = thread() % kQuantizeTile;
        const QuantizeTarget& target = config.plain == kSpan ? step_.plain : step_.transposed;
#pragma unroll 1
        for (int block = 0; block < kBlocks; ++block) {
            float magnitude = 0;
#pragma unroll
            for (int fragment = 0; fragment < kFragmentsPerBlock; ++fragment) {
                magnitude =
                    ptx::max_or_nan(magnitude, shared.magnitudes[kSide][block * kFragmentsPerBlock + fragment][line]);
            }
            const float scale = block_scale(magnitude, step_.ue8m0);
            shared.factors[kSide][block][line] = 1 / scale;
            if (kSide == kRows && line < tile_.rows && block * config.block < tile_.columns) {
                store_scale(target, tile_.row + line, tile_.column / config.block + block, scale);
            }
            if (kSide == kColumns && line < tile_.columns && block * config.block < tile_.transposed_rows) {
                store_scale(target, tile_.transposed_row / config.block + block, tile_.column + line, scale);
            }
        }
    }

    // An element of the fragment, scaled into E4M3's range.
    template <ScaleSpan kSpan>
    [[nodiscard]] DEVICE_INLINE float scaled(const Shared& shared, int row, int column) const {
        const float value = fragment_[row][column];
        if constexpr (kSpan == ScaleSpan::kAlongRow) {
            return value * shared.factors[kRows][across() / kFragmentsPerBlock][down() * kQuantizeRun + row];
        } else if constexpr (kSpan == ScaleSpan::kAlongColumn) {
            return value * shared.factors[kColumns][down() / kFragmentsPerBlock][across() * kQuantizeRun + column];
        } else {
            return value * shared.factors[0][0][0];
        }
    }

    // Both results take two rows at a time, so that few elements are live as floats at once.
    DEVICE_INLINE void encode_fragment(Shared& shared) const {
        const MatrixView& target = step_.plain.codes;
        u8* to = target.at(tile_.matrix, tile_.row + down() * kQuantizeRun, 0) + tile_.column + across() * kQuantizeRun;
        u32 transposed[kQuantizeRun][2] = {};
#pragma unroll
        for (int row = 0; row < kQuantizeRun; ++row) {
            if constexpr (config.plain != ScaleSpan::kAbsent) {
                const uint2 codes = encode_run([&](int column) { return scaled<config.plain>(shared, row, column); });
                store_codes<config.vectors>(to, codes, count_in(row));
                to += target.row_stride;
            }
            if (config.transposed != ScaleSpan::kAbsent && row % 2 == 1) {
#pragma unroll
                for (int column = 0; column < kQuantizeRun; ++column) {
                    const u32 codes = ptx::pack_e4m3(scaled<config.transposed>(shared, row - 1, column),
                                                     scaled<config.transposed>(shared, row, column));
                    u32& word = transposed[column][row / 4];
                    word = row % 4 == 1 ? codes : __byte_perm(word, codes, 0x5410);
                }
            }
        }
        if constexpr (config.transposed != ScaleSpan::kAbsent) {
            // The XOR swizzle keeps these stores and store_transposed()'s loads free of bank conflicts.
#pragma unroll
            for (int column = 0; column < kQuantizeRun; ++column) {
                shared.codes[across() * kQuantizeRun + column][down() ^ across()] = {transposed[column][0],
                                                                                     transposed[column][1]};
            }
        }
    }

    DEVICE_INLINE void store_transposed(const Shared& shared) const {
        const MatrixView& target = step_.transposed.codes;
        const int first_line = down() * kQuantizeRun;
        const int count = tile_.transposed_rows - across() * kQuantizeRun;
        u8* to = target.at(tile_.matrix, 0, tile_.column + first_line) + tile_.transposed_row + across() * kQuantizeRun;
        const bool whole =
            count >= kQuantizeRun && (reinterpret_cast<u64>(to) | target.column_stride) % sizeof(uint2) == 0;
        if (whole) {
#pragma unroll
            for (int i = 0; i < kQuantizeRun; ++i) {
                store_codes<true>(to + i * target.column_stride, shared.codes[first_line + i][across() ^ down()],
                                  tile_.columns - first_line - i);
            }
            return;
        }
#pragma unroll 1
        for (int i = 0; i < smaller(kQuantizeRun, tile_.columns - first_line); ++i) {
            store_codes<false>(to + i * target.column_stride, shared.codes[first_line + i][across() ^ down()], count);
        }
    }

    const Quantization& step_;
    QuantizedTile tile_;
    Run<config.type> fragment_[kQuantizeRun];
};

template <const QuantizeConfig& config>
DEVICE_INLINE void quantize_tiles(const QuantizeParams& params) {
    const Quantization& step = params.step;
    const RowGroups& groups = step.groups;
    const bool grouped = config.plain == ScaleSpan::kAlongRow && groups.padded_rows > 0;
    if (params.step.pdl_trigger_early) {
        ptx::launch_dependents();
    }
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    if (grouped && blockIdx.x == 0) {
#pragma unroll 1
        for (int group = static_cast<int>(threadIdx.x); group < groups.count; group += config.threads()) {
            groups.padded_lengths[group] = round_up(groups.rows_of<WarpLanes>(group, step.rows).length, kQuantizeTile);
        }
    }
#pragma unroll 1
    for (u32 index = blockIdx.x; index < params.tiles; index += gridDim.x) {
        const TilePlace place = place_of_tile(params, index);
        const int transposed_row = place.down * kQuantizeTile;
        const int column = place.across * kQuantizeTile;
        const Span rows = grouped ? groups.rows_of_tile<WarpLanes>(place.down, step.rows)
                                  : Span{transposed_row, smaller(step.rows - transposed_row, kQuantizeTile)};
        TileQuantizer<config>(step, {.matrix = place.matrix,
                                     .row = rows.first,
                                     .rows = rows.length,
                                     .transposed_row = transposed_row,
                                     .transposed_rows = grouped ? kQuantizeTile : rows.length,
                                     .column = column,
                                     .columns = step.columns - column})
            .run();
    }
}

}  // namespace gemmsmith::generic
