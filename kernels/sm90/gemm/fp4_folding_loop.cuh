// The swap-AB mainloop for FP4 weights and more than 16 rows of a. Each thread dequantises its share of b to E4M3 in
// registers, with the scales folded in (fp4_exponent_range.cuh), so that a block of K has one partial sum.
//
// A thread reads 32 adjacent elements of K at once, and so needs only one lookup table for a row. But wgmma expects it
// to hold four from each run of 16, so the warpgroup first copies a's tile into the order that matches.
#pragma once

#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/gemm/accumulator.cuh"
#include "kernels/sm90/gemm/block_scales.cuh"
#include "kernels/sm90/gemm/fp4_exponent_range.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config, typename Mma>
class Fp4FoldingLoop {
public:
    DEVICE_INLINE Fp4FoldingLoop(StageReader<config>& stages, const GemmParams& params, int warp)
        : stages_(stages),
          barrier_(1 + warp / 4),
          copy_(shared_base() + params.layout.reordered + warp / 4 * 2 * reordered_tile_bytes(config)),
          both_copies_(2 * copy_ + reordered_tile_bytes(config)) {
        const int lane = lane_index();
        const int row = first_left_row(kTiling, warp) + lane / 4;
        codes_ = opaque(fp4_chunk_offset(row, lane % 4));
        key_ = opaque(kLayout.fp4_scales + kScaleBytes * (4 * row + lane % 4));
        a_scales_ = opaque(kLayout.a_scales + 4 * (lane % 4) * right_scale_vector(kTiling));

        // A warp takes half of each of 8 rows, in an order that keeps its stores in different banks.
        const int half = warp % 2;
        const auto a_offset = [&](int place, int chunk) {
            const int a_row = warp % 4 / 2 * 8 + place % 2 * 4 + place / 2;
            return opaque(a_row * kBlockBytes + 16 * (chunk ^ a_row % 8));
        };
        a_from_ = kLayout.a + a_offset(lane % 8, lane / 8 * 2 + half);
        a_to_ = a_offset(lane / 4, 4 * half + lane % 4);
    }

    DEVICE_INLINE void run(Accumulator<config>& accumulator, int blocks, auto& /*epilogue*/,
                           const auto& /*near_the_end*/) {
        accumulator.clear();
#pragma unroll 1
        for (; blocks > 0; --blocks) {
            add_block(accumulator);
        }
    }

private:
    using Stage = typename StageReader<config>::Stage;
    static constexpr Tiling kTiling = config.tiling;
    static constexpr StageLayout kLayout{config};
    static constexpr int kRows = 2;  // of b that a thread holds, 8 apart
    static constexpr int kAccumulators = kTiling.width / 2;
    static constexpr int kScaleBytes = config.b.has_packed_scales() ? 1 : 4;
    static_assert(kTiling.swap_ab() && kTiling.subtiles() == 1);

    DEVICE_INLINE void add_block(Accumulator<config>& accumulator) {
        const Stage stage = stages_.acquire();
        const u32 tiles = ptx::address_of_handle(stage.handle, shared_base());
        Fp4Chunk chunks[kRows];
        u32 words[ceil_div(kTiling.width, 16)][4];
        read_a(words, tiles);
        read_b(chunks, tiles, stage.header);
        write_a(words);

        Fp4Folding foldings[kRows];
        bool all_fit = true;
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
            all_fit &= ranges_[row].holds(chunks[row].key);
            foldings[row] = ranges_[row].fold(chunks[row].key);
        }
        u32 waiting = 0;  // a bit for each row
        if (!uniform(all_fit)) [[unlikely]] {
            waiting = fold_next(foldings, chunks, ~0U);
        }
        while (true) {
            const bool repeats = uniform(ptx::any_at_barrier<128>(barrier_, waiting != 0));
            add_pass(accumulator, chunks, foldings, stage);
            if (!repeats) [[likely]] {
                break;
            }
            read_b(chunks, tiles, stage.header);
            ptx::fence_proxy_async();
            waiting = fold_next(foldings, chunks, waiting);
        }
        stages_.release(stage);
    }

    DEVICE_INLINE void read_b(Fp4Chunk (&chunks)[kRows], u32 tile, u32 header) const {
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
            const u32 scale = header + key_ + 4 * kScaleBytes * 8 * row;
            chunks[row].key =
                config.b.has_packed_scales() ? ptx::load_shared_8(scale) : key_of_float(ptx::load_shared_32(scale));
        }
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
            chunks[row].codes = ptx::load_shared_128(tile + codes_ + kFp4RowBytes * 8 * row);
        }
    }

    // Word w of a row's chunk of 32 goes to the w-th run of 16 bytes. Rows past the tile's are copied, and never read.
    template <int kRounds>
    DEVICE_INLINE void read_a(u32 (&words)[kRounds][4], u32 tiles) const {
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
            ptx::load_matrices(words[round], tiles + a_from_ + 16 * round * kBlockBytes);
        }
    }

    // The two copies alternate, since other warps may still be multiplying the last one. The pass's barrier publishes
    // the new one. The fence also orders the reads of the stage before TMA refills it.
    template <int kRounds>
    DEVICE_INLINE void write_a(const u32 (&words)[kRounds][4]) {
        copy_ = both_copies_ - copy_;
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
            ptx::store_shared_words(copy_ + a_to_ + 16 * round * kBlockBytes, words[round]);
        }
        ptx::fence_proxy_async();
    }

    DEVICE_INLINE u32 fold_next(Fp4Folding (&foldings)[kRows], const Fp4Chunk (&chunks)[kRows], u32 waiting) {
        u32 still_waiting = 0;
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
            bool waits = (waiting >> row & 1) != 0;
            foldings[row] = ranges_[row].fold_next(chunks[row], waits);
            still_waiting |= waits ? 1 << row : 0;
        }
        return still_waiting;
    }

    DEVICE_INLINE void add_pass(Accumulator<config>& accumulator, const Fp4Chunk (&chunks)[kRows],
                                const Fp4Folding (&foldings)[kRows], const Stage& stage) {
        const u32 right = ptx::tile_handle(copy_);
        float a_scales[kTiling.width / 4];
        float partial[kAccumulators];
        read_scales<right_scale_vector(kTiling)>(a_scales, stage.header + a_scales_);
        unrolled<ptx::kMmasPerBlock>([&](auto step) {
            u32 weights[4];
#pragma unroll
            for (int row = 0; row < kRows; ++row) {
                const u32 codes = (&chunks[row].codes.x)[step];
                weights[row] = foldings[row].table.expand(codes);
                weights[row + 2] = foldings[row].table.expand_high(codes);
            }
            ptx::pin(weights);
            ptx::wgmma_fence();
            Mma::template run<(step > 0)>(partial, weights, ptx::descriptor(right, step));
        });
        ptx::wgmma_commit();
        stages_.look_ahead();
        ptx::wgmma_wait<0>();
        ptx::pin(partial);
#pragma unroll
        for (int i = 0; i < kAccumulators; ++i) {
            const float weighted = partial[i] * foldings[left_scale_of(i)].factor;
            accumulator.values[0][i] = fmaf(weighted, a_scales[right_scale_of(i)], accumulator.values[0][i]);
        }
    }

    StageReader<config>& stages_;
    ExponentRange<config.b.has_packed_scales()> ranges_[kRows];
    int barrier_;
    u32 copy_;  // of a's tile, reordered
    u32 both_copies_;
    // Offsets of what this lane reads and writes first.
    u32 codes_;
    u32 key_;
    u32 a_scales_;
    u32 a_from_;
    u32 a_to_;
};

}  // namespace gemmsmith::sm90
