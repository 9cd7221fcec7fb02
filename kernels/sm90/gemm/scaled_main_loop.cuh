// The mainloop for scaled FP8. The tensor cores keep only about 14 bits of a sum, and the scales may change with each
// block of K. So each block is multiplied into a fresh *partial* sum, which is then *promoted*: scaled, and added to
// the accumulator in FP32:
//
//     accumulator = fma(partial, scale_a * scale_b, accumulator)
//
// With a scale for each row of b it is fma(partial * scale_a, scale_b, accumulator).
//
// The tensor cores idle during a promotion unless another wgmma is queued: another warpgroup's, or with two partials
// this one's next. Scales are read before the wgmmas are issued. Loads that are issued after them arrive late, which
// costs a weight gradient 5% on an H200.
#pragma once

#include "kernels/sm90/gemm/accumulator.cuh"
#include "kernels/sm90/gemm/block_scales.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config, typename Mma, typename Stages>
class ScaledMainLoop {
public:
    DEVICE_INLINE ScaledMainLoop(Stages& stages, int warp)
        : stages_(stages),
          first_row_(first_left_row(kTiling, warp / 4 * 4)),
          warp_row_(first_left_row(kTiling, warp)) {}

    // Accumulates `blocks` blocks of K. With overlaps_epilogue there is at least one: the accumulator still holds the
    // previous tile, and the epilogue stores each MMA subtile while the wgmmas that replace it are in flight.
    // `near_the_end` is called once that store has ended, if possible while the last wgmmas run.
    template <typename Epilogue>
    DEVICE_INLINE void run(Accumulator<config>& accumulator, int blocks, Epilogue& epilogue, const auto& near_the_end) {
        if constexpr (kTiling.rotated) {
            run_rotated(accumulator, blocks, epilogue, near_the_end);
        } else {
            run_steps(accumulator, blocks, epilogue);
            near_the_end();
        }
    }

    // Accumulates one MMA subtile, for a split tail wave. No store may be pending. Returns a mask of the epilogue
    // subtiles that hold the result.
    DEVICE_INLINE u32 run_subtile(Accumulator<config>& accumulator, int blocks, Part part) {
        constexpr int kEpiTiles = config.epi_tiles_per_warp() / 2;
        constexpr u32 kFirstEpiTiles = (1U << kEpiTiles) - 1;
        accumulator.clear();
        if (part == Part::kFirstSubtile) {
            sum_subtile<0>(accumulator, blocks);
            return kFirstEpiTiles;
        }
        sum_subtile<1>(accumulator, blocks);
        return kFirstEpiTiles << kEpiTiles;
    }

private:
    using Stage = typename Stages::Stage;
    static constexpr Tiling kTiling = config.tiling;
    static constexpr int kSubtiles = kTiling.subtiles();
    static constexpr int kAccumulators = kTiling.width / 2;

    template <typename Epilogue>
    DEVICE_INLINE void run_steps(Accumulator<config>& accumulator, int blocks, Epilogue& epilogue) {
        if constexpr (kTiling.overlaps_epilogue) {
            step<1, true>(accumulator, epilogue);
            blocks -= stages_.progress();
        } else {
            accumulator.clear();
        }
        if constexpr (kTiling.unroll > 1) {
#pragma unroll 1
            for (; blocks >= kTiling.unroll; blocks -= kTiling.unroll) {
                step<kTiling.unroll, false>(accumulator, epilogue);
            }
        }
#pragma unroll 1
        for (; blocks > 0; blocks -= stages_.progress()) {
            step<1, false>(accumulator, epilogue);
        }
    }

    // Takes kBlocks blocks of K. It ends with no wgmma in flight, because ptxas serialises every wgmma if one of two
    // partials crosses a loop's back edge.
    template <int kBlocks, bool kOpensTile, typename Epilogue>
    DEVICE_INLINE void step(Accumulator<config>& accumulator, Epilogue& epilogue) {
        constexpr int kMmas = kBlocks * kSubtiles;
        // Beside a dequant warpgroup, no register is left to hold scales during the deferred store.
        constexpr bool kReadsLate = kOpensTile && kTiling.dequant_warpgroups > 0;
        Stage stages[kBlocks];
        float partials[kTiling.partials][kAccumulators];
        BlockScales<config> scales;

        const auto acquire = [&](auto mma) {
            if constexpr (mma % kSubtiles == 0) {
                stages[mma / kSubtiles] = stages_.acquire();
            }
        };
        const auto start = [&](auto mma) {
            multiply<mma % kSubtiles>(partials[mma % kTiling.partials], stages[mma / kSubtiles]);
        };

        unrolled<kMmas>([&](auto mma) {
            constexpr int kSubtile = mma % kSubtiles;
            constexpr bool kStartsItself = mma == 0 || kTiling.partials == 1;
            constexpr bool kOverlaps = kTiling.partials == 2 && mma + 1 < kMmas;
            const Stage& stage = stages[mma / kSubtiles];
            if constexpr (kStartsItself) {
                acquire(mma);
            }
            if constexpr (!kReadsLate) {
                scales.template read<kSubtile>(stage, warp_row_);
            }
            if constexpr (kStartsItself) {
                start(mma);
            }
            if constexpr (kOverlaps) {
                acquire(Index<mma + 1>{});
                start(Index<mma + 1>{});
            }
            if constexpr (kOpensTile) {
                epilogue.template store_deferred<kSubtile>(accumulator);
            }
            if constexpr (kReadsLate) {
                const int row = static_cast<int>(opaque(warp_row_));  // or ptxas keeps their address live
                unrolled<kSubtile + 1>([&](auto subtile) { scales.template read<subtile>(stage, row); });
            }
            scales.template combine<kSubtile>();
            if constexpr (kSubtile == kSubtiles - 1) {
                stages_.look_ahead();
            }

            auto& partial = partials[mma % kTiling.partials];
            ptx::wgmma_wait<kOverlaps ? 1 : 0>();
            ptx::pin(partial);
            if constexpr (kSubtile == kSubtiles - 1) {
                stages_.release(stage);
            }
            promote<kSubtile, kOpensTile>(accumulator, partial, scales);
        });
    }

    // Like run_steps, but the loop's back edge comes just after a block's last wgmmas have been issued. That is up to
    // 4% faster for a 128 x 256 tile.
    template <typename Epilogue>
    DEVICE_INLINE void run_rotated(Accumulator<config>& accumulator, int blocks, Epilogue& epilogue,
                                   const auto& near_the_end) {
        static_assert(kTiling.partials == 1 && kTiling.overlaps_epilogue && kSubtiles == 2);
        float partial[kAccumulators];
        BlockScales<config> scales;
        Stage stage;

        const auto open_block = [&](const auto& during_first_subtile) {
            stage = stages_.acquire();
            scales.template read<0>(stage, warp_row_);
            multiply<0>(partial, stage);
            during_first_subtile();
            scales.template combine<0>();
            ptx::wgmma_wait<0>();
            ptx::pin(partial);
            promote<0, false>(accumulator, partial, scales);

            scales.template read<1>(stage, warp_row_);
            multiply<1>(partial, stage);
            scales.template combine<1>();
            stages_.look_ahead();
        };
        const auto close_block = [&] {
            ptx::wgmma_wait<0>();
            ptx::pin(partial);
            stages_.release(stage);
            promote<1, false>(accumulator, partial, scales);
        };
        const auto end_previous_store = [&] {
            if constexpr (config.pipelines_epilogue()) {
                epilogue.end_deferred_store();
            }
        };

        step<1, true>(accumulator, epilogue);
        if (blocks == 1) {
            end_previous_store();
            near_the_end();
            return;
        }
        open_block(end_previous_store);
#pragma unroll 1
        for (; blocks > 2; --blocks) {
            close_block();
            open_block([] {});
        }
        near_the_end();
        close_block();
    }

    template <int kSubtile>
    DEVICE_INLINE void sum_subtile(Accumulator<config>& accumulator, int blocks) {
        float partial[kAccumulators];
        BlockScales<config> scales;
#pragma unroll 1
        for (; blocks > 0; --blocks) {
            const Stage stage = stages_.acquire();
            unrolled<kSubtile + 1>([&](auto subtile) { scales.template read<subtile>(stage, warp_row_); });
            multiply<kSubtile>(partial, stage);
            scales.template combine<kSubtile>();
            stages_.look_ahead();
            ptx::wgmma_wait<0>();
            ptx::pin(partial);
            stages_.release(stage);
            promote<kSubtile, false>(accumulator, partial, scales);
        }
    }

    template <int kSubtile>
    DEVICE_INLINE void multiply(float (&partial)[kAccumulators], const Stage& stage) const {
        const u32 left = ptx::handle_of_row(stage.handle, first_row_ + kTiling.left_part(kSubtile) * kMmaRows);
        const u32 right =
            ptx::handle_of_row(stage.handle, kTiling.left_rows() + kTiling.right_part(kSubtile) * kTiling.width);
        ptx::pin(partial);
        ptx::wgmma_fence();
#pragma unroll
        for (int step = 0; step < ptx::kMmasPerBlock; ++step) {
            if constexpr (config.has_prologue()) {
                Mma::run(partial, ptx::descriptor(left, step), stages_.a_descriptor(stage, step), step > 0);
            } else {
                Mma::run(partial, ptx::descriptor(left, step), ptx::descriptor(right, step), step > 0);
            }
        }
        ptx::wgmma_commit();
        __syncwarp();  // keeps ptxas from moving work on the scales between the wgmmas, which would stall them
    }

    template <int kSubtile, bool kOverwrites>
    DEVICE_INLINE static void promote(Accumulator<config>& accumulator, const float (&partial)[kAccumulators],
                                      const BlockScales<config>& scales) {
        auto& sum = accumulator.subtile(kSubtile);
#pragma unroll
        for (int i = 0; i < kAccumulators; ++i) {
            sum[i] = scales.template add<kSubtile>(kOverwrites ? 0.0F : sum[i], partial[i], i);
        }
        ptx::pin(sum);  // or ptxas sinks the FMAs below the next wgmma, which keeps this partial live
    }

    Stages& stages_;
    int first_row_;  // of the warpgroup
    int warp_row_;
};

}  // namespace gemmsmith::sm90
