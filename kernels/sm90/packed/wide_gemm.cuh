// The GEMM of gemm.cuh for many rows of a, with the same producers. Here a takes the 64-row side of wgmma and b comes
// from shared memory, so a weight is expanded once for 256 rows, and a thread needs only two scales of a for each
// wgmma.
//
// A fourth warpgroup expands b (expander.cuh). The consumers wait only for its buffers, each of which implies a stage.
#pragma once

#include "kernels/sm90/packed/gemm.cuh"
#include "kernels/sm90/packed/wide_epilogue.cuh"

namespace gemmsmith::sm90::packed {

template <const Config& config, typename Mma>
class WideConsumer {
public:
    DEVICE_INLINE WideConsumer(const GemmParams& params, int warp)
        : params_(params),
          queue_(params),
          ring_(params.layout.staging),
          buffers_(params),
          epilogue_(params, warp),
          warp_(warp),
          a_scale_(opaque(kLayout.a_scales + scale_offset(first_row_of(warp, 0) + lane_index() / 4))) {}

    DEVICE_INLINE void run() {
#pragma unroll 1
        while (true) {
            blocks_ = uniform(queue_.peek().blocks);
            const int rows = uniform(queue_.front().rows) - first_row_of(warp_ / 4 * 4, 0);
            u32 exact_slabs = 0;
            if (blocks_ > 0) {
                buffers_.wait_until_expanded();
                exact_slabs = exact_slabs_in(ring_.stage() + kLayout.headers);
            }
            const bool defers = kDefersStores && blocks_ > 0 && rows > first_row_of(0, 1) && exact_slabs == 0;
            if (!defers) {
                store<0>();
                store<1>();
                if (blocks_ < 0) {
                    return;
                }
                clear();
            } else if constexpr (kDefersStores) {
                add_block<2, true>();
            }
            if (exact_slabs != 0) {
                add_exact_blocks(exact_slabs);
            } else if (rows > first_row_of(0, 1)) {
                add_blocks<2>();
            } else if (rows > 0) {
                add_blocks<1>();
            } else {
                add_blocks<0>();
            }
            const u32 columns = column_table(params_, queue_.count());
            epilogue_.finish(sums_, queue_.pop(), columns);
        }
    }

private:
    static constexpr StageLayout kLayout{config};
    static constexpr bool kDefersStores = WideEpilogue<config>::kKeepsResults && config.a_block == kScaleBlock;
    static constexpr int kPartScaleBytes = 4 * first_row_of(0, 1);

    DEVICE_INLINE void clear() {
#pragma unroll
        for (auto& part : sums_) {
#pragma unroll
            for (float& sum : part) {
                sum = 0;
            }
        }
    }

    // The codes in the current stage have been expanded, so each slab's place can stage a warp's results.
    template <int kPart>
    DEVICE_INLINE void store() const {
        epilogue_.send(kPart, ring_.stage() + kLayout.codes + warp_ * prepacked::kBlockBytes);
    }

    DEVICE_INLINE void multiply(float (&partial)[kWideAccumulators], int part, int first_step, int steps) const {
        const u32 left = ptx::handle_of_row(ptx::tile_handle(ring_.stage()), first_row_of(warp_ / 4 * 4, part));
        const u32 right = ptx::tile_handle(buffers_.buffer());
        ptx::pin(partial);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < steps; ++i) {
            Mma::run(partial, ptx::descriptor(left, first_step + i), ptx::descriptor(right, first_step + i), i > 0);
        }
        ptx::wgmma_commit();
        __syncwarp();  // keeps ptxas from moving other work between the wgmmas, which would stall them
    }

    DEVICE_INLINE void read_a_scales(float (&scales)[2], int part, int step) const {
        const u32 from = ring_.stage() + a_scale_ + part * kPartScaleBytes + step * kLayout.a_scale_pitch;
        ptx::load_shared<1>(scales, from);
        ptx::load_shared<1>(scales + 1, from + scale_offset(8));
    }

    // Returns the stage that is left, which is still to be released.
    DEVICE_INLINE u32 wait_for_next_block() {
        const u32 stage = ring_.stage();
        ring_.advance();
        buffers_.advance();
        if (--blocks_ > 0) {
            buffers_.wait_until_expanded();
        }
        return stage;
    }

    template <bool kOverwrites = false>
    DEVICE_INLINE static void promote(float (&sums)[kWideAccumulators], float (&partial)[kWideAccumulators],
                                      const float (&scales)[2]) {
#pragma unroll
        for (int i = 0; i < kWideAccumulators; ++i) {
            sums[i] = fmaf(partial[i], scales[i / 2 % 2], kOverwrites ? 0.0F : sums[i]);
        }
        ptx::pin(sums);  // or the FMAs sink below the next wgmma, which keeps this partial live
    }

    // With kOpensTile each part of the previous tile is stored while the same part's first wgmmas run.
    template <int kParts, bool kOpensTile>
    DEVICE_INLINE void add_block() {
        unrolled<kParts>([&](auto part) {
            float partial[kWideAccumulators];
            float scales[2];
            read_a_scales(scales, part, 0);
            multiply(partial, part, 0, kSteps);
            if constexpr (kOpensTile) {
                store<part>();
            }
            constexpr bool kIsLast = part == kParts - 1;
            const u32 stage = kIsLast ? wait_for_next_block() : 0;
            ptx::wgmma_wait<0>();
            ptx::pin(partial);
            if constexpr (kIsLast) {
                ring_.release(stage);
            }
            promote<kOpensTile>(sums_[part], partial, scales);
        });
    }

    // Each wgmma has its own partial sum. Unrolled, the loop would have sums and partials in the same register banks.
    template <int kParts>
    DEVICE_INLINE void add_block_by_steps(const auto& add_step) {
#pragma unroll 1
        for (int step = 0; step < kSteps; ++step) {
            unrolled<kParts>([&](auto part) {
                float partial[kWideAccumulators];
                float scales[2];
                read_a_scales(scales, part, step % config.a_scales_in_block());
                multiply(partial, part, step, 1);
                ptx::wgmma_wait<0>();
                ptx::pin(partial);
                add_step(sums_[part], partial, scales, step);
            });
        }
        __syncwarp();
        ring_.release(wait_for_next_block());
    }

    template <int kParts>
    DEVICE_INLINE void add_blocks() {
#pragma unroll 1
        while (blocks_ > 0) {
            if constexpr (config.a_block == kScaleBlock && kParts > 0) {
                add_block<kParts, false>();
            } else {
                add_block_by_steps<kParts>(
                    [](auto& sums, auto& partial, const auto& scales, int) { promote(sums, partial, scales); });
            }
        }
    }

    // For a tile with rows that do not fold, whose scales are applied in FP32.
    DEVICE_INLINE void add_exact_blocks(u32 exact_slabs) {
#pragma unroll 1
        while (blocks_ > 0) {
            add_block_by_steps<2>([&](auto& sums, const auto& partial, const auto& scales, int step) {
                promote_exactly(sums, partial, scales, step, exact_slabs);
            });
        }
    }

    DEVICE_INLINE void promote_exactly(float (&sums)[kWideAccumulators], const float (&partial)[kWideAccumulators],
                                       const float (&a_scales)[2], int step, u32 exact_slabs) const {
        const u32 records = ring_.stage() + kLayout.records + prepacked::record_offset(lane_index() % 4 * 2) + step;
#pragma unroll
        for (int slab = 0; slab < config.tiling.slabs(); ++slab) {
            float b_scales[4] = {1, 1, 1, 1};
            if ((exact_slabs >> slab & 1) != 0) {
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const int offset = slab * prepacked::kRecordBytes + prepacked::record_offset(i / 2 * 8 + i % 2);
                    b_scales[i] = __uint_as_float(unpacked_scale(ptx::load_shared_8(records + offset), 0));
                }
            }
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                float& sum = sums[8 * slab + i];
                sum = fmaf(partial[8 * slab + i], a_scales[i / 2 % 2] * b_scales[i / 4 * 2 + i % 2], sum);
                asm volatile("" : "+f"(sum));  // one slab at a time, for want of registers
            }
        }
    }

    const GemmParams& params_;
    TileQueue queue_;
    StageRing<config> ring_;
    BufferRing buffers_;
    WideEpilogue<config> epilogue_;
    int warp_;
    u32 a_scale_;     // this thread's offset in a stage
    int blocks_ = 0;  // that the tile has left
    float sums_[2][kWideAccumulators];
};

template <const Config& config, typename Mma>
DEVICE_INLINE void wide_gemm(const GemmParams& params) {
    run_warps<config>(params, [&](int warp) { WideConsumer<config, Mma>(params, warp).run(); });
}

}  // namespace gemmsmith::sm90::packed
