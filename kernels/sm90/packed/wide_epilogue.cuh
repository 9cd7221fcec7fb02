// Stores the tiles of wide_gemm.cuh. A warp holds 16 rows of each of its warpgroup's two parts, in all 128 columns.
#pragma once

#include "kernels/ptx/convert.cuh"
#include "kernels/sm90/packed/pipeline.cuh"

namespace gemmsmith::sm90::packed {

constexpr int kWideAccumulators = 64;  // of a thread, in one part

// The first row of a tile that a warp holds. The parts alternate between the warpgroups, which then share a short tile.
constexpr int first_row_of(int warp, int part) {
    return 128 * part + 16 * warp;
}

// A finished tile. It may be stored while the next one is multiplied.
template <const Config& config>
class WideEpilogue {
public:
    // Other stores need the registers of a partial sum, so they cannot run beside a wgmma.
    static constexpr bool kCanDefer = bytes_of(config.epilogue.d) == 2 && config.store == Store::kVectors;

    DEVICE_INLINE WideEpilogue(const GemmParams& params, int warp) : params_(params), warp_(warp) {}

    // `columns` is the address of the tile's factors, which its biases follow.
    DEVICE_INLINE void aim_at(const Tile& tile, u32 columns) {
        row_ = tile.row;
        d_ = params_.output.d_row(tile.group, tile.row);
        column_ = uniform(tile.column);
        rows_ = column_ < params_.schedule.n ? uniform(tile.rows) : 0;
        columns_ = columns;
    }

    // `buffer` is 1024 bytes of shared memory that only this warp uses.
    DEVICE_INLINE void store(const float (&sums)[kWideAccumulators], int part, u32 buffer) const {
        const int first_row = first_row_of(warp_, part);
        if (first_row >= rows_) {
            return;
        }
        if constexpr (kBytes == 2 && config.store != Store::kElements) {
            store_vectors(sums, first_row, buffer);
        } else {
            store_pairs(sums, first_row);
        }
    }

private:
    static constexpr DType kType = config.epilogue.d;
    static constexpr int kBytes = bytes_of(kType);

    // The thread's eight values among 16 columns.
    DEVICE_INLINE void finish(float (&values)[8], const float* sums, int first_column, int lane) const {
        const u32 from = columns_ + 4 * first_column + 16 * (lane & 3);
        float factors[4];
        float biases[4];
        ptx::load_shared<4>(factors, from);
        ptx::load_shared<4>(biases, from + kColumnTableBytes / 2);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int column = i / 4 * 2 + i % 2;
            values[i] = epilogue_value(sums[i], factors[column], biases[column], config.epilogue.activation);
        }
    }

    // Pair i of a thread is in this row and column of its warp.
    [[nodiscard]] DEVICE_INLINE static int row_of(int pair) {
        return lane_index() / 4 + pair % 2 * 8;
    }
    [[nodiscard]] DEVICE_INLINE static int column_of(int pair) {
        return pair / 2 * 8 + lane_index() % 4 * 2;
    }

    [[nodiscard]] DEVICE_INLINE bool has(int first_row, int pair) const {
        return first_row + row_of(pair) < rows_ && column_ + pair / 2 * 8 < params_.schedule.n;
    }
    [[nodiscard]] DEVICE_INLINE const u8* c_of(int first_row, int pair) const {
        return params_.output.c_row(0, row_ + first_row + row_of(pair)) + i64{column_ + column_of(pair)} * kBytes;
    }

    // The buffer holds 16 rows of 32 columns, swizzled so that neither side has bank conflicts.
    [[nodiscard]] DEVICE_INLINE static u32 chunk_offset(int row, int chunk) {
        return 64 * row + 16 * (chunk ^ row / 2 % 4);
    }

    DEVICE_INLINE void store_vectors(const float (&sums)[kWideAccumulators], int first_row, u32 buffer) const {
        const OutputParams& output = params_.output;
        const int lane =
            static_cast<int>(opaque(lane_index()) % 32);  // or what follows from it stays live in the mainloop
        u32 c[kWideAccumulators / 2] = {};
        if constexpr (config.store == Store::kVectorsWithC) {
#pragma unroll
            for (int pair = 0; pair < kWideAccumulators / 2; ++pair) {
                c[pair] = has(first_row, pair) ? ptx::load_global_32(c_of(first_row, pair)) : 0;
            }
        }
        const int own_rows = rows_ - first_row - lane / 4;
        const int own_columns = params_.schedule.n - column_ - lane % 4 * 8;
        u8* to = d_ + (first_row + lane / 4) * output.d_stride + i64{column_ + lane % 4 * 8} * kBytes;
        unrolled<4>([&](auto quarter) {
            __syncwarp();
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int sixteenth = 2 * quarter + half;
                float values[8];
                finish(values, sums + 8 * sixteenth, 16 * sixteenth, lane);
                u32 matrices[4];
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    if constexpr (config.store == Store::kVectorsWithC) {
                        const u32 pair = c[4 * sixteenth + i];
                        values[2 * i] = with_residual(values[2 * i], ptx::to_float(pair, kType), output.beta);
                        values[2 * i + 1] =
                            with_residual(values[2 * i + 1], ptx::to_float(pair >> 16, kType), output.beta);
                    }
                    matrices[i] = ptx::pack_pair<kType>(values[2 * i], values[2 * i + 1]);
                }
                ptx::store_matrices(buffer + (chunk_offset(lane % 16, lane / 16) ^ 32 * half), matrices);
            }
            __syncwarp();
            const u32 from = buffer + chunk_offset(lane / 4, lane % 4);
            const uint4 vectors[2] = {ptx::load_shared_128(from), ptx::load_shared_128(from + 64 * 8)};
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                if (8 * half < own_rows && 32 * quarter < own_columns) {
                    ptx::store_global_128(to + 8 * half * output.d_stride + 32 * quarter * kBytes, vectors[half]);
                }
            }
        });
        __syncwarp();
    }

    DEVICE_INLINE void store_pairs(const float (&sums)[kWideAccumulators], int first_row) const {
        const OutputParams& output = params_.output;
        unrolled<kWideAccumulators / 8>([&](auto sixteenth) {
            u32 c[8] = {};
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                if (output.c != nullptr && has(first_row, 4 * sixteenth + i / 2)) {
                    c[i] = ptx::load_bits(c_of(first_row, 4 * sixteenth + i / 2) + i % 2 * kBytes, kType);
                }
            }
            float values[8];
            finish(values, sums + 8 * sixteenth, 16 * sixteenth, lane_index());
#pragma unroll
            for (int i = 0; i < 8; i += 2) {
                const int pair = 4 * sixteenth + i / 2;
                u8* to = d_ + (first_row + row_of(pair)) * output.d_stride + i64{column_ + column_of(pair)} * kBytes;
                const float first = with_residual(values[i], ptx::to_float(c[i], kType), output.beta);
                const float second = with_residual(values[i + 1], ptx::to_float(c[i + 1], kType), output.beta);
                if constexpr (config.store == Store::kElements) {
                    ptx::store_element_if<kType>(has(first_row, pair), to, first);
                    ptx::store_element_if<kType>(has(first_row, pair), to + kBytes, second);
                } else if (has(first_row, pair)) {
                    ptx::store_global_64(to, {__float_as_uint(first), __float_as_uint(second)});
                }
            }
            __syncwarp();
        });
    }

    const GemmParams& params_;
    int warp_;
    int row_ = 0;
    int column_ = 0;
    u8* d_ = nullptr;  // the start of that row
    int rows_ = 0;     // 0 if there is nothing to store
    u32 columns_ = 0;
};

}  // namespace gemmsmith::sm90::packed
