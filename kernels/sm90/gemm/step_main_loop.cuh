// The mainloop for scales in blocks of 32. That is the K of one wgmma, so each of a block's four *steps* gets a fresh
// partial sum, and is promoted by itself:
//
//     accumulator = fma(partial, scale_a * scale_b, accumulator)
//
// A step's FMAs take as long as its wgmma, or twice as long with a scale for each row of b, and the two overlap little.
// So the partials form two *sets*, of which one is in flight while the other is promoted. With one set, a tile of
// 128 x 128 is 20% slower on an H200. Every tiling adds the same terms in the same order.
//
// FP4 weights are expanded to E4M3 in the registers that wgmma reads.
#pragma once

#include "kernels/ptx/fp4.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/gemm/block_scales.cuh"

namespace gemmsmith::sm90 {

// A consumer thread's scales for one step. A side has one for each row, or one for each segment of b.
template <const GemmConfig& config>
class StepScales {
public:
    static constexpr int kAccumulators = config.tiling.width / 2;

    // Where a thread's first scales of the first step lie in a stage's header.
    struct Offsets {
        u32 left;
        u32 right;
    };

    DEVICE_INLINE static Offsets offsets_of(int warp_row) {
        const int left = kLeftRows ? warp_row + lane_index() / 4 * 2 : warp_row / config.segment_columns();
        const u32 right = kRightRows ? opaque(4 * kRightVector * (lane_index() % 4)) : 0;
        return {opaque(4 * left) + (kTiling.swap_ab() ? kLayout.b_scales : kLayout.a_scales),
                right + (kTiling.swap_ab() ? kLayout.a_scales : kLayout.b_scales)};
    }

    DEVICE_INLINE void read(u32 header, int step, Offsets offsets) {
        const u32 first = header + step * kLayout.step_bytes;
        ptx::load_shared<kLeftRows ? 2 : 1>(left_, first + offsets.left);
        if constexpr (kRightRows) {
            read_scales<kRightVector>(right_, first + offsets.right);
        } else {
            ptx::load_shared<kRightVector>(right_, first + offsets.right);
        }
    }

    // The scales are multiplied first, so that a huge one and a tiny one cancel before either meets the partial sum.
    // That is an FMA with zero, since only FMAs are patched to yield (src/backends/sm90/cubin_patch.h).
    DEVICE_INLINE void promote(float (&sum)[kAccumulators], const float (&partial)[kAccumulators]) const {
#pragma unroll
        for (int i = 0; i < kAccumulators; ++i) {
            const float left = left_[kLeftRows ? left_scale_of(i) : 0];
            const float right = right_[kRightRows ? right_scale_of(i) : i / 4 * 8 / config.segment_columns()];
            sum[i] = fmaf(partial[i], fmaf(left, right, 0.0F), sum[i]);
        }
    }

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr StageLayout kLayout{config};
    static constexpr bool kLeftRows = config.b.has_row_scales() || !kTiling.swap_ab();
    static constexpr bool kRightRows = config.b.has_row_scales() || kTiling.swap_ab();
    static constexpr int kRightVector =
        kRightRows ? right_scale_vector(kTiling) : (config.segments() > 2 ? 4 : config.segments());
    static_assert(kRightRows || config.segments() <= 4);

    float left_[2];
    float right_[kRightRows ? kTiling.width / 4 : kRightVector];
};

template <const GemmConfig& config, typename Mma>
class StepMainLoop {
public:
    DEVICE_INLINE StepMainLoop(StageReader<config>& stages, int warp)
        : stages_(stages),
          first_row_(first_left_row(kTiling, warp / 4 * 4)),
          offsets_(Scales::offsets_of(first_left_row(kTiling, warp))) {
        if constexpr (config.fp4()) {
            const int row = first_left_row(kTiling, warp) + lane_index() / 4;
            table_ = ptx::Fp4Table::unscaled();
            codes_ = opaque(fp4_chunk_offset(row, 0) + lane_index() % 4 * 2);
        }
    }

    DEVICE_INLINE void run(Accumulator<config>& accumulator, int blocks, auto& /*epilogue*/,
                           const auto& /*near_the_end*/) {
        accumulator.clear();
#pragma unroll 1
        for (; blocks >= kTiling.unroll; blocks -= kTiling.unroll) {
            add_blocks<kTiling.unroll>(accumulator.values[0]);
        }
        if constexpr (kTiling.unroll > 1) {
#pragma unroll 1
            for (; blocks > 0; --blocks) {
                add_blocks<1>(accumulator.values[0]);
            }
        }
    }

private:
    using Stage = typename StageReader<config>::Stage;
    using Scales = StepScales<config>;
    static constexpr Tiling kTiling = config.tiling;
    static constexpr StageLayout kLayout{config};
    static constexpr int kAccumulators = Scales::kAccumulators;
    // A set's wgmmas are one *group*: they are committed and waited for together.
    static constexpr int kGroupSteps = kTiling.partials / 2;
    static constexpr int kBlockGroups = ptx::kMmasPerBlock / kGroupSteps;
    static_assert(kTiling.subtiles() == 1 && !kTiling.overlaps_epilogue && (kTiling.swap_ab() || !config.fp4()));
    static_assert(kTiling.partials == 2 || kTiling.partials == 4 || kTiling.partials == 8);

    using Set = float[kGroupSteps][kAccumulators];

    static constexpr int first_step_of(int group) {
        return group % kBlockGroups * kGroupSteps;
    }

    // It ends with no wgmma in flight, because ptxas serialises them all if one of two sets crosses a loop's back edge.
    template <int kBlocks>
    DEVICE_INLINE void add_blocks(float (&sum)[kAccumulators]) {
        constexpr int kGroups = kBlocks * kBlockGroups;
        Stage stages[kBlocks];
        Set sets[2];
        Scales scales[kGroupSteps];
        const auto start = [&](auto group) {
            if constexpr (group % kBlockGroups == 0) {
                stages[group / kBlockGroups] = stages_.acquire();
            }
            multiply(sets[group % 2], stages[group / kBlockGroups], first_step_of(group));
        };

        start(Index<0>{});
        unrolled<kGroups>([&](auto group) {
            constexpr bool kIsLast = group + 1 == kGroups;
            constexpr bool kEndsBlock = (group + 1) % kBlockGroups == 0;
            constexpr int kFirstStep = first_step_of(group);
            const Stage& stage = stages[group / kBlockGroups];
            Set& set = sets[group % 2];
            unrolled<kGroupSteps>([&](auto i) { scales[i].read(stage.header, kFirstStep + i, offsets_); });
            if constexpr (!kIsLast) {
                start(Index<group + 1>{});
            }
            if constexpr (kIsLast || (group + 2 < kGroups && (group + 2) % kBlockGroups == 0)) {
                stages_.look_ahead();
            }
            if constexpr (kEndsBlock && config.fp4()) {
                ptx::fence_proxy_async();  // TMA will overwrite the codes that were read
            }

            ptx::wgmma_wait<kIsLast ? 0 : 1>();
            unrolled<kGroupSteps>([&](auto i) { ptx::pin(set[i]); });
            if constexpr (kEndsBlock) {
                stages_.release(stage);
            }
            unrolled<kGroupSteps>([&](auto i) { scales[i].promote(sum, set[i]); });
            ptx::pin(sum);  // or ptxas sinks the FMAs below the next wgmma, which keeps these partials live
        });
    }

    DEVICE_INLINE void multiply(Set& set, const Stage& stage, int first_step) const {
        if constexpr (config.fp4()) {
            u32 weights[kGroupSteps][4];
            unrolled<kGroupSteps>([&](auto i) { read_codes(weights[i], stage, first_step + i); });
            unrolled<kGroupSteps>([&](auto i) { expand(weights[i]); });
            ptx::wgmma_fence();
            unrolled<kGroupSteps>([&](auto i) {
                Mma::template run<false>(set[i], weights[i],
                                         ptx::descriptor(stage.handle + kLayout.a / 16, first_step + i));
            });
        } else {
            const u32 left = ptx::handle_of_row(stage.handle, first_row_);
            const u32 right = ptx::handle_of_row(stage.handle, kTiling.left_rows());
            unrolled<kGroupSteps>([&](auto i) { ptx::pin(set[i]); });
            ptx::wgmma_fence();
            unrolled<kGroupSteps>([&](auto i) {
                Mma::run(set[i], ptx::descriptor(left, first_step + i), ptx::descriptor(right, first_step + i), false);
            });
        }
        ptx::wgmma_commit();
        __syncwarp();  // keeps ptxas from moving work on the scales before the wgmmas
    }

    // A register of wgmma's left operand is four neighbours along K, which are two bytes of FP4.
    DEVICE_INLINE void read_codes(u32 (&codes)[4], const Stage& stage, int step) const {
        const u32 first = ptx::address_of_handle(stage.handle, shared_base()) + (codes_ ^ 16 * step);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            codes[i] = ptx::load_shared_16(first + i % 2 * 8 * kFp4RowBytes + i / 2 * 8);
        }
    }

    DEVICE_INLINE void expand(u32 (&codes)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            codes[i] = table_.expand(codes[i]);
        }
        ptx::pin(codes);
    }

    StageReader<config>& stages_;
    int first_row_;  // of the warpgroup
    typename Scales::Offsets offsets_;
    ptx::Fp4Table table_;
    u32 codes_ = 0;  // the offset of this thread's first FP4 codes in a tile
};

}  // namespace gemmsmith::sm90
