// The two sides of the mainloop: the thread that issues the MMAs, and the consumers, which take the sums out of TMEM.
// An accumulator holds a whole tile's sums, or with a promotion the partial sums of one block of K.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/sm100/gemm/pipeline.cuh"

namespace gemmsmith::sm100 {

// Issues one stage's MMAs. Unless it `adds`, the first overwrites the accumulator.
template <const GemmConfig& config>
DEVICE_INLINE void multiply_block(const GemmParams& params, u32 tmem, int stage, u32 accumulator, bool adds) {
    constexpr int kCtas = config.tiling.ctas;
    const Shared<config>& shared = shared_of<config>();
    // The offsets are added to one handle, since with small tiles this thread's instructions can limit the kernel.
    const u32 origin = ptx::handle_of(shared_address(&shared));
    const auto handle_of = [&](const void* part) {
        return origin + (shared_address(part) - shared_address(&shared)) / 16;
    };
    const u32 to_tiles = stage * (sizeof(shared.tiles[0]) / 16);
    const u32 to_scales = stage * (sizeof(shared.scales[0]) / 16);
    const u32 b_scales = tmem + config.accumulators() * config.tiling.m + stage * config.scale_columns();
    const u32 a_scales = b_scales + kAtomColumns;
    if constexpr (config.block_scaled()) {
        ptx::copy_scales_to_tmem<kCtas>(b_scales, handle_of(shared.scales[0].b) + to_scales);
#pragma unroll
        for (int atom = 0; atom < config.a_atoms(); ++atom) {
            const u32 from = config.promotes() ? handle_of(shared.unit_scales)
                                               : handle_of(&shared.scales[0].a[atom * kAtomRows]) + to_scales;
            ptx::copy_scales_to_tmem<kCtas>(a_scales + atom * kAtomColumns, from);
        }
    }
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
        const u64 b = ptx::tile_descriptor(handle_of(shared.tiles[0].b) + to_tiles, step,
                                           !config.scaled() && params.b.transposed);
        const u64 a = ptx::tile_descriptor(handle_of(shared.tiles[0].a) + to_tiles, step,
                                           !config.scaled() && params.a.transposed);
        if constexpr (config.block_scaled()) {
            ptx::block_scaled_mma<kCtas>(accumulator, b, a, params.instruction, {b_scales, a_scales, step},
                                         adds || step > 0);
        } else {
            ptx::mma<kCtas, config.scaled()>(accumulator, b, a, params.instruction, adds || step > 0);
        }
    }
}

// One thread calls it, in a pair that of the leader.
template <const GemmConfig& config>
DEVICE_INLINE void issue_mmas(const GemmParams& params, u32 tmem) {
    constexpr int kCtas = config.tiling.ctas;
    const Shared<config>& shared = shared_of<config>();
    RingPosition<config.stages()> stage;
    RingPosition<config.accumulators()> accumulator;
    for_each_tile<config, false>([&](const Tile& tile) {
#pragma unroll 1
        for (int block = 0; block < tile.blocks; ++block, stage.advance()) {
            const bool begins = config.promotes() || block == 0;
            if (begins) {
                accumulator.wait_until_emptied(shared.accumulators[accumulator.slot].empty);
            }
            stage.wait_until_filled(shared.stages[stage.slot].full);
            ptx::tmem_fence_after_sync();
            multiply_block<config>(params, tmem, stage.slot, tmem + accumulator.slot * config.tiling.m, !begins);
            if constexpr (!config.promotes()) {
                ptx::commit_mmas<kCtas>(shared.stages[stage.slot].empty.here());
            }
            if (config.promotes() || block == tile.blocks - 1) {
                ptx::commit_mmas<kCtas>(shared.accumulators[accumulator.slot].full.here());
                accumulator.advance();
            }
        }
    });
}

// A consumer thread's results: one column of the tile, in consecutive rows.
template <const GemmConfig& config>
struct Sums {
    static constexpr int kRows = config.tiling.consumer_rows();

    int column;  // these two count within the tile
    int row;
    float values[kRows];
};

template <const GemmConfig& config>
class AccumulatorReader {
public:
    DEVICE_INLINE AccumulatorReader(const GemmParams& params, u32 tmem, int warp)
        : params_(params), first_row_(warp / 4 * kRows), tmem_(tmem + (warp % 4 * 32 << 16) + first_row_) {}

    // The accumulator is free again before the tile is stored, so even a single one idles the tensor cores only
    // briefly.
    DEVICE_INLINE Sums<config> read(int blocks) {
        Sums<config> sums{.column = static_cast<int>(threadIdx.x % kTileColumns), .row = first_row_, .values = {}};
        if constexpr (config.promotes()) {
#pragma unroll 1
            for (int block = 0; block < blocks; ++block) {
                promote(sums);
            }
        } else if (blocks > 0) {
            const u32 from = acquire();
#pragma unroll
            for (int row = 0; row < kRows; row += ptx::kTmemLoadColumns) {
                ptx::load_tmem(&sums.values[row], from + row);
            }
            release();
        }
        return sums;
    }

private:
    static constexpr int kRows = Sums<config>::kRows;

    [[nodiscard]] DEVICE_INLINE u32 acquire() const {
        accumulator_.wait_until_filled(shared_of<config>().accumulators[accumulator_.slot].full);
        __syncwarp();
        ptx::tmem_fence_after_sync();
        return tmem_ + accumulator_.slot * config.tiling.m;
    }

    DEVICE_INLINE void release() {
        const Mbarrier& empty = shared_of<config>().accumulators[accumulator_.slot].empty;
        ptx::tmem_fence_before_sync();
        __syncwarp();
        empty.in_leader<config.tiling.ctas>().arrive_in_cluster_if(lane_index() == 0);
        accumulator_.advance();
    }

    DEVICE_INLINE void promote(Sums<config>& sums) {
        const auto& scales = shared_of<config>().scales[stage_.slot];
        const auto& barriers = shared_of<config>().stages[stage_.slot];
        stage_.wait_until_filled(barriers.prepared);
        if (config.loop == MainLoop::kMixed || params_.has_one_b_scale) {
            add_partial_sums(sums, scales.a, [](float scale) { return scale; });
        } else {
            float b_scale = 0;
            ptx::load_shared<1>(&b_scale, shared_address(&scales.b[sums.column]));
            add_partial_sums(sums, scales.a, [&](float a_scale) { return a_scale * b_scale; });
        }
        release();
        barriers.empty.here().arrive_once();
        stage_.advance();
    }

    template <typename Factor>
    DEVICE_INLINE void add_partial_sums(Sums<config>& sums, const u32* a_scales, const Factor& factor_of) const {
        constexpr int kRun = ptx::kTmemLoadColumns;
        const u32 from = acquire();
#pragma unroll
        for (int row = 0; row < kRows; row += kRun) {
            float scales[kRun];
            float partials[kRun];
#pragma unroll
            for (int i = 0; i < kRun; i += 4) {
                ptx::load_shared<4>(&scales[i], shared_address(&a_scales[first_row_]) + 4 * (row + i));
            }
            ptx::load_tmem(partials, from + row);
#pragma unroll
            for (int i = 0; i < kRun; ++i) {
                sums.values[row + i] = fmaf(partials[i], factor_of(scales[i]), sums.values[row + i]);
            }
        }
    }

    const GemmParams& params_;
    int first_row_;
    u32 tmem_;
    RingPosition<config.stages()> stage_;
    RingPosition<config.accumulators()> accumulator_;
};

}  // namespace gemmsmith::sm100
