// The main loop for block-scaled FP8. The tensor cores keep only about 14 bits of a sum, and the scales change with
// each block of K. So each block is multiplied into a fresh partial sum, which is then scaled and added in FP32:
//
//     sum = fma(partial, scale_a * scale_b, sum)
//
// The tensor cores idle unless some wgmma is queued meanwhile: another warpgroup's, or with two partials our own next.
#pragma once

#include "kernels/sm90/scales.cuh"
#include "kernels/sm90/sums.cuh"

namespace gemmsmith::sm90 {

template <GemmConfig config, typename Mma>
class ScaledMainLoop {
public:
    DEVICE_INLINE ScaledMainLoop(StageReader<config>& stages, int warp)
        : stages_(stages),
          first_row_(first_left_row(kTiling, warp / 4 * 4)),
          warp_row_(first_left_row(kTiling, warp)) {}

    // Sums `blocks` blocks. With defers_store there is at least one: the sums still hold the previous tile, and the
    // epilogue stores each piece while the product that replaces it is in flight.
    template <typename Epilogue>
    DEVICE_INLINE void run(Sums<config>& sums, int blocks, Epilogue& epilogue) {
        if constexpr (config.defers_store()) {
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
    static constexpr int kPieces = kTiling.left_parts * kTiling.right_parts;
    static constexpr int kAccumulators = kTiling.width / 2;
    static constexpr int kMmasPerBlock = ptx::kMmasPerBlock;
    static_assert(!kTiling.left_in_registers || kTiling.left_parts == 1);

    // Ends with nothing in flight, because ptxas serialises every wgmma if one crosses a loop's back edge.
    template <int kBlocks, bool kOpensTile, typename Epilogue>
    DEVICE_INLINE void step(Sums<config>& sums, Epilogue& epilogue) {
        constexpr int kProducts = kBlocks * kPieces;
        Stage stages[kBlocks];
        float partials[kTiling.partials][kAccumulators];
        u32 left[kBlocks][kMmasPerBlock][4];

        const auto start = [&](auto product) {
            constexpr int kBlock = product / kPieces;
            if constexpr (product % kPieces == 0) {
                stages[kBlock] = stages_.acquire();
                read_left(left[kBlock], stages[kBlock]);
            }
            multiply<product % kPieces>(partials[product % kTiling.partials], left[kBlock], stages[kBlock]);
        };

        unrolled<kProducts>([&](auto product) {
            constexpr int kPiece = product % kPieces;
            constexpr int kLeftPart = kPiece / kTiling.right_parts;
            constexpr int kRightPart = kPiece % kTiling.right_parts;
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
            const auto factors = read_factors<config, kRightPart>(stage.header, warp_row_ + kLeftPart * kMmaRows);
            if constexpr (kPiece == kPieces - 1) {
                stages_.look_ahead();
            }

            auto& partial = partials[product % kTiling.partials];
            ptx::wgmma_wait<kOverlaps ? 1 : 0>();
            ptx::pin(partial);
            if constexpr (kPiece == kPieces - 1) {
                stages_.release(stage);
            }
            float* sum = sums.values[kLeftPart] + kRightPart * kAccumulators;
#pragma unroll
            for (int i = 0; i < kAccumulators; ++i) {
                sum[i] = fmaf(partial[i], factors[i], kOpensTile ? 0.0F : sum[i]);
            }
        });
    }

    DEVICE_INLINE void read_left(u32 (&fragments)[kMmasPerBlock][4], const Stage& stage) const {
        if constexpr (kTiling.left_in_registers) {
            const int lane = lane_index();
            const u32 tiles = shared_base() + 16 * (stage.handle - ptx::tile_handle(shared_base()));
            const u32 first = (warp_row_ + lane % 16) * kBlockBytes + (lane / 16 ^ lane % 8) * 16;
#pragma unroll
            for (int k = 0; k < kMmasPerBlock; ++k) {
                ptx::load_matrices(fragments[k], tiles + (first ^ 32 * k));
            }
        }
    }

    template <int kPiece>
    DEVICE_INLINE void multiply(float (&partial)[kAccumulators], const u32 (&fragments)[kMmasPerBlock][4],
                                const Stage& stage) const {
        const u32 left = ptx::handle_of_row(stage.handle, first_row_ + kPiece / kTiling.right_parts * kMmaRows);
        const u32 right =
            ptx::handle_of_row(stage.handle, kTiling.left_rows() + kPiece % kTiling.right_parts * kTiling.width);
        ptx::pin(partial);
        ptx::wgmma_fence();
#pragma unroll
        for (int k = 0; k < kMmasPerBlock; ++k) {
            if constexpr (kTiling.left_in_registers) {
                Mma::run(partial, fragments[k], ptx::descriptor(right, k), k > 0);
            } else {
                Mma::run(partial, ptx::descriptor(left, k), ptx::descriptor(right, k), k > 0);
            }
        }
        ptx::wgmma_commit();
        __syncwarp();  // stops ptxas from moving the reads of scales in between the wgmmas, where they stall the later
                       // ones
    }

    StageReader<config>& stages_;
    int first_row_;  // of the warpgroup
    int warp_row_;
};

}  // namespace gemmsmith::sm90
