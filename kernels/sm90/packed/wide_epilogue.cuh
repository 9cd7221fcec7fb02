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

// Aligned 16-bit results are rounded when the tile ends, and wait in half the registers until send() takes them. So
// they can leave while the next tile's first wgmmas run. Any others are stored at once.
template <const Config& config>
class WideEpilogue {
public:
    static constexpr bool kKeepsResults = bytes_of(config.epilogue.d) == 2 && config.store != Store::kElements;

    DEVICE_INLINE WideEpilogue(const GemmParams& params, int warp) : params_(params), warp_(warp) {}

    // `table` is the tile's column_table().
    DEVICE_INLINE void finish(const float (&sums)[2][kWideAccumulators], const Tile& tile, u32 table) {
        d_ = params_.output.d_row(tile.group, tile.row) + i64{tile.column} * kBytes;
        columns_ = uniform(params_.schedule.n - tile.column);
        rows_ = columns_ > 0 ? uniform(tile.rows) : 0;
        const u8* c = params_.output.c_row(0, tile.row) + i64{tile.column} * kBytes;
        if constexpr (config.store == Store::kVectorsWithC || config.epilogue.activation != Activation::kNone) {
            finish_parts<0, 1>(sums, c, table);
            finish_parts<1, 1>(sums, c, table);
        } else {
            finish_parts<0, 2>(sums, c, table);  // the tensor cores idle meanwhile, so the table is read only once
        }
        __syncwarp();
    }

    // `buffer` is 1024 bytes of shared memory that only this warp uses. It takes 16 rows of 32 columns at a time.
    DEVICE_INLINE void send(int part, u32 buffer) const {
        const int first_row = first_row_of(warp_, part);
        if (!kKeepsResults || first_row >= rows_) {
            return;
        }
        const int lane = static_cast<int>(opaque(lane_index()) % 32);  // or what follows stays live in the mainloop
        const int own_rows = rows_ - first_row - lane / 4;
        const int own_columns = columns_ - lane % 4 * 8;
        u8* upper = d_ + (first_row + lane / 4) * params_.output.d_stride + lane % 4 * 16;
        u8* const rows[2] = {upper, upper + 8 * params_.output.d_stride};
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {
            __syncwarp();
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const u32* pairs = results_[part] + 8 * quarter + 4 * half;
                ptx::store_matrices(buffer + (chunk_offset(lane % 16, lane / 16) ^ 32 * half),
                                    {pairs[0], pairs[1], pairs[2], pairs[3]});
            }
            __syncwarp();
            const u32 from = buffer + chunk_offset(lane / 4, lane % 4);
            const uint4 vectors[2] = {ptx::load_shared_128(from), ptx::load_shared_128(from + chunk_offset(8, 0))};
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                if (8 * half < own_rows && 32 * quarter < own_columns) {
                    ptx::store_global_128(rows[half] + 64 * quarter, vectors[half]);
                }
            }
        }
        __syncwarp();
    }

private:
    static constexpr DType kType = config.epilogue.d;
    static constexpr int kBytes = bytes_of(kType);
    static constexpr int kPairs = kWideAccumulators / 2;

    // The swizzle keeps both sides of the buffer free of bank conflicts.
    static constexpr u32 chunk_offset(int row, int chunk) {
        return 64 * row + 16 * (chunk ^ row / 2 % 4);
    }

    [[nodiscard]] DEVICE_INLINE int row_of(int part, int pair) const {
        return first_row_of(warp_, part) + lane_index() / 4 + pair % 2 * 8;
    }
    [[nodiscard]] DEVICE_INLINE bool has(int part, int pair) const {
        return row_of(part, pair) < rows_ && pair / 2 * 8 < columns_;
    }
    [[nodiscard]] DEVICE_INLINE i64 offset_of(int part, int pair, i64 row_stride) const {
        return row_of(part, pair) * row_stride + lane_index() % 4 * 2 * kBytes + pair / 2 * 8 * kBytes;
    }

    template <int kFirstPart, int kParts>
    DEVICE_INLINE void finish_parts(const float (&sums)[2][kWideAccumulators], const u8* c, u32 table) {
        u32 addends[kPairs] = {};
        // The branch also keeps ptxas from loading both parts at once, for which it has no registers.
        if (config.store == Store::kVectorsWithC && first_row_of(warp_, kFirstPart) < rows_) {
#pragma unroll
            for (int pair = 0; pair < kPairs; ++pair) {
                if (has(kFirstPart, pair)) {
                    addends[pair] = ptx::load_global_32(c + offset_of(kFirstPart, pair, params_.output.c_stride));
                }
            }
        }
#pragma unroll
        for (int run = 0; run < kPairs / 2; ++run) {
            float terms[4];
            ptx::load_shared<4>(terms, table + 64 * run + 16 * (lane_index() % 4));
#pragma unroll
            for (int index = 0; index < 2 * kParts; ++index) {
                const int part = kFirstPart + index / 2;
                const int pair = 2 * run + index % 2;
                float values[2];
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    values[i] =
                        epilogue_value(sums[part][2 * pair + i], terms[i], terms[2 + i], config.epilogue.activation);
                    if constexpr (config.store == Store::kVectorsWithC) {
                        values[i] = with_residual(values[i], ptx::to_float(addends[pair] >> 16 * i, kType),
                                                  params_.output.beta);
                    }
                }
                if constexpr (kKeepsResults) {
                    results_[part][pair] = ptx::pack_pair<kType>(values[0], values[1]);
                } else {
                    store_pair(values, c, part, pair);
                }
            }
        }
    }

    DEVICE_INLINE void store_pair(float (&values)[2], const u8* c, int part, int pair) const {
        const OutputParams& output = params_.output;
        if (!has(part, pair)) {
            return;
        }
#pragma unroll
        for (int i = 0; i < 2 && output.c != nullptr; ++i) {
            const u32 bits = ptx::load_bits(c + offset_of(part, pair, output.c_stride) + i * kBytes, kType);
            values[i] = with_residual(values[i], ptx::to_float(bits, kType), output.beta);
        }
        u8* to = d_ + offset_of(part, pair, output.d_stride);
        if constexpr (config.store == Store::kElements) {
            ptx::store_element<kType>(to, values[0]);
            ptx::store_element<kType>(to + kBytes, values[1]);
        } else {
            ptx::store_global_64(to, {__float_as_uint(values[0]), __float_as_uint(values[1])});
        }
    }

    const GemmParams& params_;
    int warp_;
    u8* d_ = nullptr;  // the last finished tile's corner
    int rows_ = 0;     // 0 if there is nothing to send
    int columns_ = 0;  // from there to the edge
    u32 results_[2][kPairs] = {};
};

}  // namespace gemmsmith::sm90::packed
