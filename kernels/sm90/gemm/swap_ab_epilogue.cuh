// Stores a swap-AB tile, whose accumulator is transposed: a warp holds 16 columns of d, and all the tile's rows.
// Aligned 16-bit output is transposed back in shared memory and written as whole 32-byte sectors. Any other is written
// element by element.
#pragma once

#include "kernels/ptx/convert.cuh"
#include "kernels/sm90/gemm/accumulator.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config>
class SwapABEpilogue {
public:
    // `buffers` is the field of the layout that says where the warps' buffers lie.
    DEVICE_INLINE SwapABEpilogue(const GemmParams& params, int warp, const int& buffers)
        : params_(params), buffers_(buffers), warp_(warp) {}

    DEVICE_INLINE void apply_epilogue(Accumulator<config>& accumulator, const Tile& tile) const {
        const OutputParams& output = params_.output;
#pragma unroll
        for (int part = 0; part < kTiling.left_parts; ++part) {
            u32 bits[2] = {};
            float factors[2];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int column = first_column(tile, part) + lane_index() / 4 + 8 * half;
                factors[half] = column_factor<config>(params_, tile.group, column);
                if (output.bias != nullptr && column < params_.schedule.n) {
                    bits[half] = ptx::load_bits(output.bias + column * output.bias_stride, output.bias_type);
                }
            }
            const float biases[2] = {ptx::to_float(bits[0], output.bias_type),
                                     ptx::to_float(bits[1], output.bias_type)};
#pragma unroll
            for (int i = 0; i < kTiling.m() / 2; ++i) {
                accumulator.values[part][i] = epilogue_value(accumulator.values[part][i], factors[i / 2 % 2],
                                                             biases[i / 2 % 2], config.epilogue.activation);
            }
        }
    }

    // Before the mainloop, so that the loads of c do not wait for memory after it.
    DEVICE_INLINE void prefetch_c(const Tile& tile) const {
        const int column = first_column(tile, 0);
        if (params_.output.c != nullptr && lane_index() < tile.rows && column < params_.schedule.n) {
            ptx::prefetch_line_to_l1(params_.output.c_row(tile.group, tile.row + lane_index()) + i64{column} * kBytes);
        }
        __syncwarp();
    }

    // Nothing is deferred, but NVRTC before 12.4 looks this up even in a discarded branch.
    template <int kSubtile>
    DEVICE_INLINE static void store_deferred(Accumulator<config>& /*accumulator*/) {}

    DEVICE_INLINE void store(Accumulator<config>& accumulator, const Tile& queued, u32 owned) const {
        const Tile tile = queued;
        if (config.always_applies_epilogue() || params_.output.affine) {
            apply_epilogue(accumulator, tile);
        }
        store_unchanged(accumulator, tile, owned);
    }

    DEVICE_INLINE void store_unchanged(Accumulator<config>& accumulator, const Tile& tile, u32 owned) const {
        unrolled<config.epi_tiles_per_warp()>([&](auto epi_tile) {
            if ((owned >> epi_tile & 1) == 0 || first_row(epi_tile) >= tile.rows) {
                return;
            }
            if constexpr (kBytes == 2 && config.store == Store::kVectors) {
                store_vectors<epi_tile>(accumulator.epi_tile(epi_tile), tile);
            } else {
                store_elements<epi_tile>(accumulator.epi_tile(epi_tile), tile);
            }
        });
    }

    DEVICE_INLINE void finish() const {}

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr DType kType = config.epilogue.d;
    static constexpr int kBytes = config.d_bytes();

    static constexpr int first_row(int epi_tile) {
        return epi_tile % config.epi_tiles_per_part() * config.epi_tile_width();
    }

    [[nodiscard]] DEVICE_INLINE int first_column(const Tile& tile, int part) const {
        return tile.column + first_left_row(kTiling, warp_) + part * kMmaRows;
    }

    // The buffer holds the four 8 x 8 matrices one after another, so a lane reads back the row whose address it gave.
    template <int kEpiTile>
    DEVICE_INLINE void store_vectors(const float* values, const Tile& tile) const {
        constexpr int kBlocks = config.width_of_epi_tile(kEpiTile) / 4;
        const int lane = lane_index();
        const u32 line = shared_base() + buffers_ + warp_ * store_buffer_bytes(config) + 16 * lane;
        u32 blocks[kBlocks];
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
            blocks[i] = ptx::pack_pair<kType>(values[2 * i], values[2 * i + 1]);
        }
        __syncwarp();
        ptx::store_matrices_transposed(line, blocks);
        __syncwarp();
        const uint4 vector = ptx::load_shared_128(line);
        const int row = first_row(kEpiTile) + lane / 16 * 8 + lane % 8;
        const int column = first_column(tile, kEpiTile / config.epi_tiles_per_part()) + lane / 8 % 2 * 8;
        if (row < tile.rows && column < params_.schedule.n) {
            ptx::store_global_128(
                params_.output.d_row(tile.group, tile.row + row) + i64{column_of_d<config>(params_, column)} * kBytes,
                vector);
        }
    }

    template <int kEpiTile>
    DEVICE_INLINE void store_elements(const float* values, const Tile& tile) const {
        constexpr int kValues = config.width_of_epi_tile(kEpiTile) / 2;
        const OutputParams& output = params_.output;
        const int row = first_row(kEpiTile) + lane_index() % 4 * 2;
        const int column = first_column(tile, kEpiTile / config.epi_tiles_per_part()) + lane_index() / 4;
        const auto for_each_element = [&](const auto& visit) {
#pragma unroll
            for (int i = 0; i < kValues; ++i) {
                const int row_step = i / 4 * 8 + i % 2;
                const int column_step = i / 2 % 2 * 8;
                if (row + row_step < tile.rows && column + column_step < params_.schedule.n) {
                    visit(i, tile.row + row + row_step,
                          i64{column_of_d<config>(params_, column + column_step)} * kBytes);
                }
            }
        };
        u32 addends[kValues] = {};
        if (output.c != nullptr) {
            for_each_element([&](int i, int at_row, i64 offset) {
                addends[i] = ptx::load_bits(output.c_row(tile.group, at_row) + offset, kType);
            });
        }
        for_each_element([&](int i, int at_row, i64 offset) {
            const float value = with_residual(values[i], ptx::to_float(addends[i], kType), output.beta);
            ptx::store_element<kType>(output.d_row(tile.group, at_row) + offset, value);
        });
    }

    const GemmParams& params_;
    const int& buffers_;
    int warp_;
};

}  // namespace gemmsmith::sm90
