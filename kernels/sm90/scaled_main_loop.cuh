// The main loop for block-scaled FP8. The tensor cores keep only about 14 bits of a sum, and the scales change with
// each block of K. So each block is multiplied into a fresh partial sum, which is then scaled and added in FP32:
//
//     sum = fma(partial, scale_a * scale_b, sum)
//
// The tensor cores idle unless some wgmma is queued meanwhile: another warpgroup's, or with two partials our own next.
#pragma once

#include "kernels/sm90/block_scales.cuh"
#include "kernels/sm90/sums.cuh"

namespace gemmsmith::sm90 {

template <GemmConfig config, typename Mma>
class ScaledMainLoop {
public:
    DEVICE_INLINE ScaledMainLoop(StageReader<config>& stages, int warp)
        : stages_(stages),
          first_row_(first_left_row(kTiling, warp / 4 * 4)),
          warp_row_(first_left_row(kTiling, warp)),
          own_turn_(1 + warp / 4),
          next_turn_(1 + (warp / 4 + 1) % kTiling.warpgroups) {
        if constexpr (kTurns) {
            ptx::pass_by_if(next_turn_ == 1, 1);
        }
    }

    // Sums `blocks` blocks. With defers_store there is at least one: the sums still hold the previous tile, and the
    // epilogue stores each piece while the product that replaces it is in flight.
    template <typename Epilogue>
    DEVICE_INLINE void run(Sums<config>& sums, int blocks, Epilogue& epilogue, bool all_work) {
        in_turns_ = all_work;
        if constexpr (kTiling.experiment & 32) {
            if constexpr (!config.tiling.defers_store) {
                sums.clear();
                if (uniform(blocks == 0))
                    return;
            }
            float partial[kAccumulators];
            BlockScales<config> scales;
            Stage stage;
            const auto open = [&](auto first) {
                if constexpr (decltype(first){} || !(kTiling.experiment & 64))
                    stage = stages_.acquire();
                unrolled<kPieces>([&](auto piece) {
                    multiply<piece>(partial, stage);
                    if constexpr (decltype(first){} && config.tiling.defers_store) {
                        epilogue.template store_deferred<piece>(sums);
                        float* sum = sums.values[kTiling.left_part(piece)] + kTiling.right_part(piece) * kAccumulators;
#pragma unroll
                        for (int i = 0; i < kAccumulators; ++i)
                            if (piece == kPieces - 1)
                                sum[i] = 0;
                    }
                    scales.template read<piece>(stage.header, warp_row_);
                    if constexpr (piece < kPieces - 1) {
                        ptx::wgmma_wait<0>();
                        ptx::pin(partial);
                        add<piece, decltype(first){} && config.tiling.defers_store>(sums, partial, scales);
                    }
                });
                stages_.look_ahead();
            };
            const auto close = [&] {
                ptx::wgmma_wait<0>();
                ptx::pin(partial);
                stages_.release(stage);
                add<kPieces - 1, false>(sums, partial, scales);
            };
            open(Index<1>{});
#pragma unroll 1
            for (; blocks > 1; --blocks) {
                if constexpr (kTiling.experiment & 64) {
                    const Stage previous = stage;
                    const bool landed = stages_.landed();
                    if (!landed) [[unlikely]] {
                        ptx::wgmma_wait<0>();
                        stages_.release(previous);
                    }
                    stage = stages_.acquire();
                    ptx::wgmma_wait<0>();
                    ptx::pin(partial);
                    stages_.release(previous, landed);
                    add<kPieces - 1, false>(sums, partial, scales);
                } else {
                    close();
                }
                open(Index<0>{});
            }
            close();
            return;
        }
        if constexpr (config.tiling.defers_store) {
            step<1, true>(sums, epilogue);
            --blocks;
        } else {
            sums.clear();
        }
        if constexpr (kTiling.unroll > 1) {
#pragma unroll 1
            for (; blocks >= kTiling.unroll; blocks -= kTiling.unroll) {
                step<kTiling.unroll, false>(sums, epilogue);
            }
        }
#pragma unroll 1
        for (; blocks > 0; --blocks) {
            step<1, false>(sums, epilogue);
        }
    }

private:
    using Stage = typename StageReader<config>::Stage;
    static constexpr Tiling kTiling = config.tiling;
    static constexpr int kPieces = kTiling.pieces();
    static constexpr int kAccumulators = kTiling.width / 2;
    static constexpr bool kTurns = (kTiling.experiment & 4) != 0;

    // Ends with nothing in flight, because ptxas serialises every wgmma if one of two partials crosses a back edge.
    template <int kBlocks, bool kOpensTile, typename Epilogue>
    DEVICE_INLINE void step(Sums<config>& sums, Epilogue& epilogue) {
        constexpr int kProducts = kBlocks * kPieces;
        Stage stages[kBlocks];
        float partials[kTiling.partials][kAccumulators];
        BlockScales<config> scales;

        const auto start = [&](auto product) {
            if constexpr (product % kPieces == 0) {
                stages[product / kPieces] = stages_.acquire();
            }
            multiply<product % kPieces>(partials[product % kTiling.partials], stages[product / kPieces]);
        };

        unrolled<kProducts>([&](auto product) {
            constexpr int kPiece = product % kPieces;
            constexpr bool kOverlaps = kTiling.partials == 2 && product + 1 < kProducts;
            if constexpr (product == 0 || kTiling.partials == 1) {
                start(product);
            }
            if constexpr (kOverlaps) {
                start(Index<product + 1>{});
            }
            if constexpr (kOpensTile) {
                epilogue.template store_deferred<kPiece>(sums);
            }
            const Stage& stage = stages[product / kPieces];
            scales.template read<kPiece>(stage.header, warp_row_);
            if constexpr (kPiece == kPieces - 1) {
                stages_.look_ahead();
            }

            auto& partial = partials[product % kTiling.partials];
            ptx::wgmma_wait<kOverlaps ? 1 : 0>();
            ptx::pin(partial);
            if constexpr (kPiece == kPieces - 1) {
                stages_.release(stage);
            }
            add<kPiece, kOpensTile>(sums, partial, scales);
        });
    }

    template <int kPiece>
    DEVICE_INLINE void multiply(float (&partial)[kAccumulators], const Stage& stage) const {
        const u32 left = ptx::handle_of_row(stage.handle, first_row_ + kTiling.left_part(kPiece) * kMmaRows);
        const u32 right =
            ptx::handle_of_row(stage.handle, kTiling.left_rows() + kTiling.right_part(kPiece) * kTiling.width);
        ptx::pin(partial);
        if constexpr (kTurns) {
            ptx::wait_at_if(in_turns_, own_turn_);
        }
        ptx::wgmma_fence();
#pragma unroll
        for (int step = 0; step < ptx::kMmasPerBlock; ++step) {
            Mma::run(partial, ptx::descriptor(left, step), ptx::descriptor(right, step), step > 0);
        }
        ptx::wgmma_commit();
        if constexpr (kTurns) {
            ptx::pass_by_if(in_turns_, next_turn_);
        }
        __syncwarp();  // stops ptxas from moving the reads of scales between the wgmmas, where they stall the later
                       // ones
    }

    template <int kPiece, bool kOverwrites>
    DEVICE_INLINE static void add(Sums<config>& sums, const float (&partial)[kAccumulators],
                                  const BlockScales<config>& scales) {
        float* sum = sums.values[kTiling.left_part(kPiece)] + kTiling.right_part(kPiece) * kAccumulators;
#pragma unroll
        for (int i = 0; i < kAccumulators; ++i) {
            sum[i] = scales.template add<kPiece>(kOverwrites ? 0.0F : sum[i], partial[i], i);
        }
        ptx::pin(reinterpret_cast<float(&)[kAccumulators]>(*sum));
    }

    StageReader<config>& stages_;
    int first_row_;  // of the warpgroup
    int warp_row_;
    int own_turn_;
    int next_turn_;
    bool in_turns_ = false;
};

}  // namespace gemmsmith::sm90
