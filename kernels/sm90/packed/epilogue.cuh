// Stores a tile, whose accumulator is transposed. Each warp turns its epilogue subtiles back in a buffer of its own,
// after which a lane holds eight adjacent columns of one row of d.
#pragma once

#include "kernels/sm90/packed/main_loop.cuh"

namespace gemmsmith::sm90::packed {

template <const Config& config>
class Epilogue {
public:
    DEVICE_INLINE Epilogue(const GemmParams& params, const Tile& tile, int warp)
        : output_(params.output),
          tile_(tile),
          n_(params.schedule.n),
          column_(tile.column + warp * kChunks * 8),
          buffer_(shared_base() + params.layout.staging + warp * kEpiTileBytes) {}

    // `owned` has a bit for each epilogue subtile that is to be stored.
    DEVICE_INLINE void store(Accumulator<config>& accumulator, u32 owned) const {
        if (column_ >= n_) {
            return;
        }
        if (config.epilogue.activation != Activation::kNone || output_.affine) {
            apply(accumulator);
        }
        if constexpr (kBytes == 2 && config.store == Store::kVectors) {
            store_rounded(accumulator, owned);
        } else {
            store_from_floats(accumulator, owned);
        }
    }

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr DType kType = config.epilogue.d;
    static constexpr int kBytes = bytes_of(kType);
    static constexpr int kChunks = 2 * kTiling.subtiles;  // of eight columns, in a warp
    static constexpr int kRows = kTiling.epi_tile_rows();

    [[nodiscard]] DEVICE_INLINE static int own_row() { return lane_index() / kChunks; }
    [[nodiscard]] DEVICE_INLINE int own_column() const { return column_ + lane_index() % kChunks * 8; }

    // Whether this lane has a part of the epilogue subtile to store.
    [[nodiscard]] DEVICE_INLINE bool stores(int epi_tile, u32 owned) const {
        return (owned >> epi_tile & 1) != 0 && epi_tile * kRows + own_row() < tile_.rows && own_column() < n_;
    }

    DEVICE_INLINE void apply(Accumulator<config>& accumulator) const {
        u32 bits[kChunks] = {};
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
            const int column = column_ + 8 * chunk + lane_index() / 4;
            if (output_.bias != nullptr && column < n_) {
                bits[chunk] = ptx::load_bits(output_.bias + column * output_.bias_stride, output_.bias_type);
            }
        }
        float biases[kChunks];
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
            biases[chunk] = ptx::to_float(bits[chunk], output_.bias_type);
        }
#pragma unroll
        for (int i = 0; i < Accumulator<config>::kCount; ++i) {
            accumulator.values[i] = epilogue_value(accumulator.values[i], output_.alpha,
                                                   biases[accumulator.b_row_of(i)], config.epilogue.activation);
        }
    }

    // A row of one of stmatrix's four matrices. The swizzle keeps the lanes that read in different banks.
    [[nodiscard]] DEVICE_INLINE u32 matrix_row(int matrix, int row) const {
        return buffer_ + 128 * matrix + 16 * (row ^ matrix % kChunks * (8 / kChunks));
    }

    // Two epilogue subtiles fit the buffer in 16 bits, and go through it together.
    DEVICE_INLINE void store_rounded(const Accumulator<config>& accumulator, u32 owned) const {
        const u32 written = matrix_row(lane_index() / 8, lane_index() % 8);
        const u32 read = matrix_row(own_row() / 8 * kChunks + lane_index() % kChunks, own_row() % 8);
        u8* to = output_.d_row(tile_.group, tile_.row + own_row()) + i64{own_column()} * kBytes;
        unrolled<ceil_div(kTiling.epi_tiles(), 2)>([&](auto pair) {
            constexpr int kFirst = 2 * pair;
            constexpr int kCount = smaller(2, kTiling.epi_tiles() - kFirst);
            if (kFirst * kRows >= tile_.rows) {
                return;
            }
            __syncwarp();
#pragma unroll
            for (int i = 0; i < kCount; ++i) {
                const float* values = accumulator.values + (kFirst + i) * kEpiTileValues;
                u32 matrices[4];
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    matrices[j] = ptx::pack_pair<kType>(values[2 * j], values[2 * j + 1]);
                }
                ptx::store_matrices_transposed(written + i * kEpiTileBytes / 2, matrices);
            }
            __syncwarp();
            uint4 vectors[kCount];
#pragma unroll
            for (int i = 0; i < kCount; ++i) {
                vectors[i] = ptx::load_shared_128(read + i * kEpiTileBytes / 2);
            }
#pragma unroll
            for (int i = 0; i < kCount; ++i, to += kRows * output_.d_stride) {
                if (stores(kFirst + i, owned)) {
                    ptx::store_global_128(to, vectors[i]);
                }
            }
        });
    }

    // Eight floats of a row. The swizzle keeps the lanes that write in different banks.
    [[nodiscard]] DEVICE_INLINE u32 float_chunk(int row, int chunk) const {
        return buffer_ + 32 * ((row * kChunks + chunk) ^ row % 8 / 2);
    }

    DEVICE_INLINE void store_from_floats(const Accumulator<config>& accumulator, u32 owned) const {
        if (output_.c != nullptr) {
#pragma unroll 1
            for (int row = lane_index(); row < tile_.rows; row += 32) {
                ptx::prefetch_line(output_.c_row(0, tile_.row + row) + i64{column_} * kBytes);
            }
        }
        unrolled<kTiling.epi_tiles()>([&](auto epi_tile) {
            if (epi_tile * kRows >= tile_.rows) {
                return;
            }
            __syncwarp();
#pragma unroll
            for (int i = 0; i < kEpiTileValues; ++i) {
                const int row = i / (2 * kChunks) * 8 + lane_index() % 4 * 2 + i % 2;
                ptx::store_shared(float_chunk(row, accumulator.b_row_of(i)) + lane_index() / 4 * 4,
                                  accumulator.values[epi_tile * kEpiTileValues + i]);
            }
            __syncwarp();
            float values[8];
            ptx::load_shared<4>(values, float_chunk(own_row(), lane_index() % kChunks));
            ptx::load_shared<4>(values + 4, float_chunk(own_row(), lane_index() % kChunks) + 16);
            if (stores(epi_tile, owned)) {
                store_eight(values, tile_.row + epi_tile * kRows + own_row());
            }
        });
        __syncwarp();
    }

    DEVICE_INLINE void store_eight(float (&values)[8], int row) const {
        const i64 offset = i64{own_column()} * kBytes;
        if (output_.c != nullptr) {
            add_c(values, output_.c_row(0, row) + offset);
        }
        u8* to = output_.d_row(tile_.group, row) + offset;
        if constexpr (config.store == Store::kElements) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                ptx::store_element<kType>(to + i * kBytes, values[i]);
            }
        } else {
            u32 words[2 * kBytes];
#pragma unroll
            for (int i = 0; i < 2 * kBytes; ++i) {
                words[i] =
                    kBytes == 4 ? __float_as_uint(values[i]) : ptx::pack_pair<kType>(values[2 * i], values[2 * i + 1]);
            }
#pragma unroll
            for (int i = 0; i < 2 * kBytes; i += 4) {
                ptx::store_global_128(to + 4 * i, {words[i], words[i + 1], words[i + 2], words[i + 3]});
            }
        }
    }

    DEVICE_INLINE void add_c(float (&values)[8], const u8* from) const {
        u32 bits[8];
        if constexpr (config.store == Store::kElements) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                bits[i] = ptx::load_bits(from + i * kBytes, kType);
            }
        } else {
            constexpr int kInVector = 16 / kBytes;
#pragma unroll
            for (int first = 0; first < 8; first += kInVector) {
                const uint4 vector = ptx::load_global_128(from + first * kBytes);
                const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
                for (int i = 0; i < kInVector; ++i) {
                    bits[first + i] = words[i * kBytes / 4] >> i * kBytes % 4 * 8;
                }
            }
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            values[i] = with_residual(values[i], ptx::to_float(bits[i], kType), output_.beta);
        }
    }

    const OutputParams& output_;
    const Tile& tile_;
    int n_;
    int column_;  // the warp's first
    u32 buffer_;
};

}  // namespace gemmsmith::sm90::packed
