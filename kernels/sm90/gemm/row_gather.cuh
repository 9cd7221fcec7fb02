// Loads a tile of a whose rows are scattered, so that an expert layer need not copy each token to its experts' rows.
// Hopper's TMA cannot gather, so the rows are copied with cp.async, in the swizzle that TMA gives. wgmma sees them only
// after a proxy fence, which the consumers make (StageReader).
//
// Beside a busy mainloop a warp copies about 16 rows in 0.1 us on an H200, which is too slow for a tile of 128 rows. So
// the scale loader and the spare warp take alternate runs of 16.
#pragma once

#include "kernels/generic/watchdog.cuh"
#include "kernels/ptx/staging.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace gemmsmith::sm90 {

// Eight lanes copy a row's block of K, for four rows of every run. The tile's sources are kept in shared memory, since
// a producer warp has too few registers for them. Past the tile's last row they repeat that one.
template <const GemmConfig& config, int kFirstRun>
class RowGather {
public:
    DEVICE_INLINE RowGather(const GemmParams& params, const Tile& tile)
        : params_(params), from_(params.gathered.values + 16 * (lane_index() % 8)), rows_(tile.rows) {
        __syncwarp();
#pragma unroll
        for (int first = 0; first < config.tiling.m(); first += 2 * kStride) {
            const int row = first + kFirstRun * kRunRows + lane_index() / kRunRows * kStride + lane_index() % kRunRows;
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
        for (int row = kFirstRun * kRunRows; row < rows_; row += kStride) {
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
    static constexpr int kRunRows = 16;
    static constexpr int kStride = 2 * kRunRows;

    [[nodiscard]] DEVICE_INLINE u32 sources() const {
        return shared_base() + params_.layout.row_sources;
    }

    const GemmParams& params_;
    const u8* from_;
    int rows_;
};

// The spare warp is also the watchdog, so its waits here have the same deadline.
template <const GemmConfig& config>
DEVICE_INLINE void gather_odd_runs(const GemmParams& params, const Watchdog& watchdog) {
    TileQueue queue(params);
    StageRing<config> ring(params);
    ptx::pdl_wait();
    for (Tile tile = queue.copy_front(); tile.exists(); tile = queue.copy_front()) {
        queue.pop();
        RowGather<config, 1> rows(params, tile);
#pragma unroll 1
        for (int block = 0; block < tile.blocks; ++block) {
            watchdog.wait(ring.empty(), ring.parity() ^ 1);
            rows.copy_block(16 * ring.tiles() + ring.kLayout.a);
            ring.full().arrive_after_copies();
            ring.advance();
        }
    }
    ptx::wait_for_all_copies();
}

}  // namespace gemmsmith::sm90
