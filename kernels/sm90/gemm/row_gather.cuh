// Loads a tile of a whose rows are scattered, so that an expert layer need not copy each token to its experts' rows.
// Hopper's TMA cannot gather, so the scale loader's warp copies the rows with cp.async, in the swizzle that TMA gives.
//
// wgmma sees what cp.async wrote only after a proxy fence. The spare warp makes that fence between each stage's `full`
// barrier and the consumers, so that neither the copies in flight nor the mainloop wait for it.
#pragma once

#include "kernels/generic/watchdog.cuh"
#include "kernels/ptx/staging.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace gemmsmith::sm90 {

// Eight lanes copy a row's block of K, for four rows of every sixteen. The tile's sources are kept in shared memory,
// since a producer warp has too few registers for them. Past the tile's last row they repeat that one.
template <const GemmConfig& config>
class RowGather {
public:
    DEVICE_INLINE RowGather(const GemmParams& params, const Tile& tile)
        : params_(params), from_(params.gathered.values + 16 * (lane_index() % 8)), rows_(tile.rows) {
        __syncwarp();
#pragma unroll
        for (int row = lane_index(); row < config.tiling.m(); row += 32) {
            if (rows_ > 0) {
                const int* source = params.gathered.sources + tile.row + smaller(row, rows_ - 1);
                ptx::store_shared(sources() + 4 * row, __uint_as_float(ptx::load_global_32(source)));
            }
        }
        __syncwarp();
    }

    DEVICE_INLINE void copy_block(u32 tile) {
        const int own_row = lane_index() / 8 * 4;
        const u32 to = tile + own_row * kBlockBytes + 16 * (lane_index() % 8 ^ own_row % 8);
#pragma unroll 1
        for (int row = 0; row < rows_; row += 16) {
            const uint4 four = ptx::load_shared_128(sources() + 4 * (row + own_row));
            const u32 rows[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                ptx::copy_vector_async((to ^ 16 * i) + (row + i) * kBlockBytes,
                                       from_ + u64{rows[i]} * params_.gathered.row_stride);
            }
        }
        from_ += kBlockBytes;
    }

private:
    [[nodiscard]] DEVICE_INLINE u32 sources() const {
        return shared_base() + params_.layout.row_sources;
    }

    const GemmParams& params_;
    const u8* from_;
    int rows_;
};

// The spare warp is also the watchdog, so its waits here have the same deadline.
template <const GemmConfig& config>
DEVICE_INLINE void fence_gathered_stages(const GemmParams& params, const Watchdog& watchdog) {
    TileQueue queue(params);
    StageRing<config> ring(params);
    for (int blocks = queue.peek().blocks; blocks >= 0; blocks = queue.peek().blocks) {
        queue.pop();
#pragma unroll 1
        for (; blocks > 0; --blocks) {
            watchdog.wait(ring.full(), ring.parity());
            ptx::fence_proxy_async();
            ring.ready().arrive_once();
            ring.advance();
        }
    }
}

}  // namespace gemmsmith::sm90
