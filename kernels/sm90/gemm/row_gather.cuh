// Loads a tile of a whose rows are scattered, so that an expert layer need not copy each token to its experts' rows.
// Hopper's TMA cannot gather, so the scale loader's warp copies the rows with cp.async, in the swizzle that TMA gives.
//
// wgmma sees what cp.async wrote only after a proxy fence. The spare warp makes that fence between each stage's `full`
// barrier and the consumers, so that neither the copies in flight nor the mainloop wait for it.
#pragma once

#include "kernels/ptx/staging.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"
#include "kernels/sm90/watchdog.cuh"

namespace gemmsmith::sm90 {

// Eight lanes copy one row's block of K.
template <const GemmConfig& config>
class RowGather {
public:
    DEVICE_INLINE RowGather(const GemmParams& params, const Tile& tile)
        : params_(params), from_(params.gathered.values + 16 * (lane_index() % 8)), rows_(tile.rows) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            const int row = 32 * run + lane_index();
            sources_[run] = row < rows_ ? ptx::load_global(params.gathered.sources[tile.row + row]) : 0;
        }
    }

    DEVICE_INLINE void copy_block(u32 tile) {
        const int own_row = lane_index() / 8;
        const u32 to = tile + own_row * kBlockBytes + 16 * (lane_index() % 8 ^ own_row);
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            if (32 * run < rows_) {
#pragma unroll
                for (int row = 32 * run; row < 32 * (run + 1); row += 4) {
                    const u32 source = __shfl_sync(kAllLanes, sources_[run], row % 32 + own_row);
                    ptx::copy_vector_async_if(row + own_row < rows_, (to ^ 16 * (row % 8)) + row * kBlockBytes,
                                              from_ + u64{source} * params_.gathered.row_stride, false);
                }
            }
        }
        from_ += kBlockBytes;
    }

private:
    static constexpr int kRuns = config.tiling.m() / 32;

    const GemmParams& params_;
    const u8* from_;
    int rows_;
    int sources_[kRuns];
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
