// The mainloop for BF16, FP16 and TF32. The tensor cores add straight into the accumulator, and the wgmmas of one block
// of K stay in flight while those of the next are issued.
#pragma once

#include "kernels/sm90/gemm/accumulator.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config, typename Mma>
class PlainMainLoop {
public:
    DEVICE_INLINE PlainMainLoop(StageReader<config>& stages, int warp)
        : stages_(stages), first_part_(warp / 4 * kTiling.left_parts) {}

    template <typename Epilogue>
    DEVICE_INLINE void run(Accumulator<config>& accumulator, int blocks, Epilogue& epilogue, const auto& near_the_end) {
        if constexpr (config.schedule == Schedule::kSummed) {
            sum_in_runs(accumulator, blocks);
        } else {
            const auto store_one_epi_tile = [&] {
                if constexpr (kTiling.overlaps_epilogue) {
                    return epilogue.store_held_epi_tile();
                }
                return false;
            };
            sum(accumulator, blocks, store_one_epi_tile, near_the_end);
        }
    }

private:
    using Stage = typename StageReader<config>::Stage;
    static constexpr Tiling kTiling = config.tiling;
    static_assert(kTiling.right_parts == 1);

    // The tensor cores round towards zero as they add, which would show over the millions of terms of summed groups. So
    // each run of blocks gets a fresh partial sum, which is promoted in FP32.
    DEVICE_INLINE void sum_in_runs(Accumulator<config>& accumulator, int blocks) {
        constexpr int kRunBlocks = 64;
        static_assert(kTiling.left_parts == 1 && !kTiling.overlaps_epilogue);
        accumulator.clear();
#pragma unroll 1
        for (; blocks > 0; blocks -= kRunBlocks) {
            Accumulator<config> partial;
            sum(
                partial, smaller(blocks, kRunBlocks), [] { return false; }, [] {});
#pragma unroll
            for (int i = 0; i < kTiling.width / 2; ++i) {
                accumulator.values[0][i] += partial.values[0][i];
            }
        }
    }

    // `store_step` does a little of the previous tile's store while wgmmas run, and returns whether more is left.
    DEVICE_INLINE void sum(Accumulator<config>& accumulator, int blocks, const auto& store_step,
                           const auto& near_the_end) {
        if (!kTiling.overlaps_epilogue && uniform(blocks == 0)) {
            accumulator.clear();
            return;
        }
        Stage stage = stages_.acquire();
        pin(accumulator);
        multiply(accumulator, stage, false);
#pragma unroll 1
        for (int block = 1; block < blocks; ++block) {
            store_step();
            const Stage previous = stage;
            stage = stages_.acquire();
            multiply(accumulator, stage, true);
            ptx::wgmma_wait<1>();
            stages_.release(previous);
        }
#pragma unroll 1
        while (store_step()) {
        }
        near_the_end();
        ptx::wgmma_wait<0>();
        pin(accumulator);
        stages_.release(stage);
    }

    DEVICE_INLINE static void pin(Accumulator<config>& accumulator) {
#pragma unroll
        for (auto& part : accumulator.values) {
            ptx::pin(part);
        }
    }

    DEVICE_INLINE void multiply(Accumulator<config>& accumulator, const Stage& stage, bool adds) const {
        const u32 right = ptx::handle_of_row(stage.handle, kTiling.left_rows());
        ptx::wgmma_fence();
#pragma unroll
        for (int part = 0; part < kTiling.left_parts; ++part) {
            const u32 left = ptx::handle_of_row(stage.handle, (first_part_ + part) * kMmaRows);
#pragma unroll
            for (int step = 0; step < ptx::kMmasPerBlock; ++step) {
                Mma::run(accumulator.values[part], ptx::descriptor<config.left_transposed()>(left, step),
                         ptx::descriptor<config.right_transposed()>(right, step), adds || step > 0);
            }
        }
        ptx::wgmma_commit();
    }

    StageReader<config>& stages_;
    int first_part_;
};

}  // namespace gemmsmith::sm90
