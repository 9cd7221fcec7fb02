// The main loop for BF16, FP16 and TF32. The tensor cores add straight into the sums, and one block's wgmmas stay in
// flight while the next block's are issued.
#pragma once

#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/sums.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config, typename Mma>
class PlainMainLoop {
public:
    DEVICE_INLINE PlainMainLoop(StageReader<config>& stages, int warp)
        : stages_(stages), first_part_(warp / 4 * kTiling.left_parts) {}

    template <typename Epilogue>
    DEVICE_INLINE void run(Sums<config>& sums, int blocks, Epilogue& epilogue, const auto& near_the_end) {
        if constexpr (config.schedule == Schedule::kSummed) {
            sum_in_runs(sums, blocks);
        } else {
            const auto store_a_slab = [&] {
                if constexpr (kTiling.defers_store) {
                    return epilogue.store_held_slab();
                }
                return false;
            };
            sum(sums, blocks, store_a_slab, near_the_end);
        }
    }

private:
    using Stage = typename StageReader<config>::Stage;
    static constexpr Tiling kTiling = config.tiling;
    static_assert(kTiling.right_parts == 1);

    // The tensor cores round towards zero as they add. Over the millions of terms of summed groups, that would show.
    DEVICE_INLINE void sum_in_runs(Sums<config>& sums, int blocks) {
        constexpr int kRunBlocks = 64;
        static_assert(kTiling.left_parts == 1 && !kTiling.defers_store);
        sums.clear();
#pragma unroll 1
        for (; blocks > 0; blocks -= kRunBlocks) {
            Sums<config> partial;
            sum(
                partial, smaller(blocks, kRunBlocks), [] { return false; }, [] {});
#pragma unroll
            for (int i = 0; i < kTiling.width / 2; ++i) {
                sums.values[0][i] += partial.values[0][i];
            }
        }
    }

    // `side_job` does a little of some other work while wgmmas run, and tells whether more is left.
    DEVICE_INLINE void sum(Sums<config>& sums, int blocks, const auto& side_job, const auto& near_the_end) {
        if (!kTiling.defers_store && uniform(blocks == 0)) {
            sums.clear();
            return;
        }
        Stage stage = stages_.acquire();
        pin(sums);
        multiply(sums, stage, false);
#pragma unroll 1
        for (int block = 1; block < blocks; ++block) {
            side_job();
            const Stage previous = stage;
            stage = stages_.acquire();
            multiply(sums, stage, true);
            ptx::wgmma_wait<1>();
            stages_.release(previous);
        }
#pragma unroll 1
        while (side_job()) {
        }
        near_the_end();
        ptx::wgmma_wait<0>();
        pin(sums);
        stages_.release(stage);
    }

    DEVICE_INLINE static void pin(Sums<config>& sums) {
#pragma unroll
        for (auto& part : sums.values) {
            ptx::pin(part);
        }
    }

    DEVICE_INLINE void multiply(Sums<config>& sums, const Stage& stage, bool adds) const {
        const u32 right = ptx::handle_of_row(stage.handle, kTiling.left_rows());
        ptx::wgmma_fence();
#pragma unroll
        for (int part = 0; part < kTiling.left_parts; ++part) {
            const u32 left = ptx::handle_of_row(stage.handle, (first_part_ + part) * kMmaRows);
#pragma unroll
            for (int step = 0; step < ptx::kMmasPerBlock; ++step) {
                Mma::run(sums.values[part], ptx::descriptor<config.left_transposed()>(left, step),
                         ptx::descriptor<config.right_transposed()>(right, step), adds || step > 0);
            }
        }
        ptx::wgmma_commit();
    }

    StageReader<config>& stages_;
    int first_part_;
};

}  // namespace gemmsmith::sm90
