#pragma once

#include "kernels/ptx/base.cuh"
#include "kernels/sm90/gemm/config.h"

namespace gemmsmith::sm90 {

// One thread's share of a tile, in the order of wgmma's accumulators (kernels/ptx/wgmma.cuh).
template <const GemmConfig& config>
struct Accumulator {
    float values[config.tiling.left_parts][config.tiling.right_rows() / 2];

    DEVICE_INLINE void clear() {
#pragma unroll
        for (auto& part : values) {
#pragma unroll
            for (float& value : part) {
                value = 0;
            }
        }
    }

    DEVICE_INLINE auto& subtile(int index) {
        constexpr Tiling kTiling = config.tiling;
        using Subtiles = float[kTiling.right_parts][kTiling.width / 2];
        return reinterpret_cast<Subtiles&>(values[kTiling.left_part(index)])[kTiling.right_part(index)];
    }

    DEVICE_INLINE float* epi_tile(int index) {
        return values[index / config.epi_tiles_per_part()] +
               index % config.epi_tiles_per_part() * config.epi_tile_width() / 2;
    }
};

// The first row of the left operand that a consumer warp holds. Each further left part is 64 rows on.
constexpr int first_left_row(const Tiling& tiling, int warp) {
    return warp / 4 * tiling.left_parts * kMmaRows + warp % 4 * kWarpRows;
}

}  // namespace gemmsmith::sm90
