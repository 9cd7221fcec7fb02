// The swap-AB mainloop for FP4 weights and up to 16 rows of a. Each thread converts its share of b to E4M3 in
// registers, where wgmma reads it. Each of a block's four steps of 32 has its own partial sum, so any scales are
// applied as they are:
//
//     accumulator = fma(p0 * scale_b0 + p1 * scale_b1 + p2 * scale_b2 + p3 * scale_b3, scale_a, accumulator)
//
// With so few rows, that is faster than fp4_folding_loop.cuh, whose warps must synchronise in every block of K.
#pragma once

#include "kernels/ptx/fp4.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/gemm/accumulator.cuh"
#include "kernels/sm90/gemm/block_scales.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config, typename Mma>
class Fp4StepwiseLoop {
public:
    DEVICE_INLINE Fp4StepwiseLoop(StageReader<config>& stages, const GemmParams& params, int warp)
        : stages_(stages),
          warp_row_(first_left_row(kTiling, warp)),
          buffer_(shared_base() + params.layout.staging + warp * store_buffer_bytes(config)) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            codes_[step] = opaque(fp4_chunk_offset(warp_row_ + lane_index() / 4, step) + 2 * (lane_index() % 4));
        }
    }

    DEVICE_INLINE void run(Accumulator<config>& accumulator, int blocks, auto& /*epilogue*/,
                           const auto& /*near_the_end*/) {
        accumulator.clear();
#pragma unroll 1
        for (; blocks > 0; --blocks) {
            add_block(accumulator.values[0]);
        }
    }

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr StageLayout kLayout{config};
    static constexpr int kSteps = ptx::kMmasPerBlock;
    static constexpr int kAccumulators = kTiling.width / 2;
    static_assert(kTiling.swap_ab() && kTiling.subtiles() == 1);

    DEVICE_INLINE void add_block(float (&accumulator)[kAccumulators]) {
        const auto stage = stages_.acquire();
        u32 weights[kSteps][4];
        read_codes(weights, ptx::address_of_handle(stage.handle, shared_base()));
        const u32 scales = prepare_scales(stage.header);

        float partials[kSteps][kAccumulators];
#pragma unroll
        for (auto& fragment : weights) {
#pragma unroll
            for (u32& codes : fragment) {
                codes = table_.expand(codes);
            }
            ptx::pin(fragment);
        }
        float b_scales[2][kSteps];
        float a_scales[kTiling.width / 4];
        ptx::load_shared<kSteps>(b_scales[0], scales);
        ptx::load_shared<kSteps>(b_scales[1], scales + 8 * 4 * kSteps);
        read_right_scales<kTiling>(a_scales, stage.header + kLayout.a_scales, 0);

        ptx::wgmma_fence();
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            Mma::template run<false>(partials[step], weights[step],
                                     ptx::descriptor(stage.handle + kLayout.a / 16, step));
        }
        ptx::wgmma_commit();
        stages_.look_ahead();
        ptx::fence_proxy_async();  // TMA will overwrite the codes that were read. The wgmmas hide the fence
        ptx::wgmma_wait<0>();
#pragma unroll
        for (auto& partial : partials) {
            ptx::pin(partial);
        }
        stages_.release(stage);

#pragma unroll
        for (int i = 0; i < kAccumulators; ++i) {
            float block = 0;
#pragma unroll
            for (int step = 0; step < kSteps; ++step) {
                block = fmaf(partials[step][i], b_scales[left_scale_of(i)][step], block);
            }
            accumulator[i] = fmaf(block, a_scales[right_scale_of(i)], accumulator[i]);
        }
    }

    // A register of wgmma's left operand is four neighbours along K, which are two bytes here.
    DEVICE_INLINE void read_codes(u32 (&weights)[kSteps][4], u32 tile) const {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                weights[step][i] = ptx::load_shared_16(tile + codes_[step] + i % 2 * 8 * kFp4RowBytes + i / 2 * 8);
            }
        }
    }

    // Where the four FP32 scales of this thread's first row are. The lanes that share a row each unpack one of them.
    [[nodiscard]] DEVICE_INLINE u32 prepare_scales(u32 header) const {
        const u32 row_offset = 4 * kSteps * (lane_index() / 4);
        if constexpr (config.b.has_packed_scales()) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const u32 byte =
                    ptx::load_shared_8(header + kLayout.fp4_scales + 4 * warp_row_ + 32 * half + lane_index());
                const float power = __uint_as_float(max(byte << 23, 1U << 22));  // byte 0 is subnormal
                ptx::store_shared(buffer_ + 4 * (32 * half + lane_index()), fmaf(power, 0, power));  // and 255 is NaN
            }
            __syncwarp();
            return buffer_ + row_offset;
        } else {
            return header + kLayout.fp4_scales + 4 * kSteps * warp_row_ + row_offset;
        }
    }

    StageReader<config>& stages_;
    ptx::Fp4Table table_ = ptx::Fp4Table::unscaled();
    int warp_row_;
    u32 buffer_;         // the warp's staging buffer, which is free during the mainloop
    u32 codes_[kSteps];  // the offset of this thread's first codes of each step in a tile
};

}  // namespace gemmsmith::sm90
