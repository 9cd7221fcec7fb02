// The mainloop for scales in blocks of 32. That is the K of one wgmma, so each of a block's four *steps* gets a fresh
// partial sum, and is promoted by itself:
//
//     accumulator = fma(partial, scale_a * scale_b, accumulator)
//
// A step's FMAs take as long as its wgmma, and twice as long with a scale for each row of b. So it is the issue slots
// that must never idle: one warpgroup promotes while another waits, or a second set of partials is in flight. Every
// tiling adds the same terms in the same order. FP4 weights are expanded to E4M3 in the registers that wgmma reads.
#pragma once

#include "kernels/ptx/fp4.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/gemm/block_scales.cuh"

namespace gemmsmith::sm90 {

// A consumer thread's scales for one step. A side has a scale for each row, or for each segment of b.
template <const GemmConfig& config>
class StepScales {
public:
    using Subtile = float[config.tiling.width / 2];

    // Where a thread's first scales lie in a step's set.
    struct Offsets {
        u32 left;
        u32 right;
    };

    DEVICE_INLINE static Offsets offsets_of(int warp_row) {
        constexpr StageLayout kLayout{config};
        const int left = kLeftRows ? warp_row + lane_index() / 4 * 2 : warp_row / config.segment_columns();
        const int right = kRightRows ? opaque(4 * kRightVector * (lane_index() % 4)) : 0;
        return {opaque(4 * left) + (kTiling.swap_ab() ? kLayout.b_scales : kLayout.a_scales),
                static_cast<u32>(right + (kTiling.swap_ab() ? kLayout.a_scales : kLayout.b_scales))};
    }

    // Loads what no earlier subtile has loaded.
    template <int kSubtile>
    DEVICE_INLINE void read(u32 step, Offsets offsets) {
        if constexpr (kTiling.right_part(kSubtile) == 0) {
            ptx::load_shared<kLeftRows ? 2 : 1>(left_, step + offsets.left + 4 * kMmaRows * kTiling.left_part(kSubtile));
        }
        if constexpr (kRightRows && kTiling.left_part(kSubtile) == 0) {
            read_scales<kRightVector>(right_, step + offsets.right + 4 * kTiling.width * kTiling.right_part(kSubtile));
        } else if constexpr (kSubtile == 0) {
#pragma unroll
            for (int i = 0; i < config.segments(); i += kRightVector) {
                ptx::load_shared<kRightVector>(right_ + i, step + offsets.right + 4 * i);
            }
        }
    }

    // With a scale for each row on both sides, no two accumulators share a product of scales, and an FMA that reads
    // three new registers takes two cycles. `kRightFirst` avoids that. It gives the same bits if the right scale is a
    // power of two that cannot make the partial overflow. The multiplications are FMAs with zero, since only those are
    // patched to yield to other warps (src/backends/sm90/cubin_patch.h).
    template <int kSubtile, bool kRightFirst = false>
    DEVICE_INLINE void promote(Subtile& sum, const Subtile& partial) const {
#pragma unroll
        for (int i = 0; i < kTiling.width / 2; ++i) {
            const int column = kTiling.right_part(kSubtile) * kTiling.width + i / 4 * 8;
            const float left = left_[kLeftRows ? left_scale_of(i) : 0];
            const float right = right_[kRightRows ? right_scale_of(i) ^ 1 : column / config.segment_columns()];
            sum[i] = kRightFirst ? fmaf(fmaf(partial[i], right, 0.0F), left, sum[i])
                                 : fmaf(partial[i], fmaf(left, right, 0.0F), sum[i]);
        }
    }

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr bool kLeftRows = config.b.has_row_scales() || !kTiling.swap_ab();
    static constexpr bool kRightRows = config.b.has_row_scales() || kTiling.swap_ab();
    static constexpr int kRightVector =
        kRightRows ? right_scale_vector(kTiling) : (config.segments() > 2 ? 4 : config.segments());

    float left_[2];
    float right_[kRightRows ? kTiling.width / 4 : round_up(config.segments(), kRightVector)];
};

template <const GemmConfig& config, typename Mma>
class StepMainLoop {
public:
    DEVICE_INLINE StepMainLoop(StageReader<config>& stages, const GemmParams& params, int warp)
        : stages_(stages),
          is_right_packed_(kTiling.swap_ab() ? params.step_scales.a_packed : params.step_scales.b_packed),
          first_row_(first_left_row(kTiling, warp / 4 * 4)),
          offsets_(Scales::offsets_of(first_left_row(kTiling, warp))) {
        if constexpr (config.fp4()) {
            table_ = ptx::Fp4Table::unscaled();
            codes_ = opaque(fp4_chunk_offset(first_left_row(kTiling, warp) + lane_index() / 4, 0) + lane_index() % 4 * 2);
        }
    }

    DEVICE_INLINE void run(Accumulator<config>& accumulator, int blocks, auto& /*epilogue*/,
                           const auto& /*near_the_end*/) {
        accumulator.clear();
        if constexpr (kTiling.unroll > 1) {
#pragma unroll 1
            for (; blocks >= kTiling.unroll; blocks -= kTiling.unroll) {
                add_blocks<kTiling.unroll>(accumulator);
            }
        }
#pragma unroll 1
        for (; blocks > 0; --blocks) {
            add_block(accumulator);
        }
    }

private:
    using Stage = typename StageReader<config>::Stage;
    using Scales = StepScales<config>;
    static constexpr Tiling kTiling = config.tiling;
    static constexpr StageLayout kLayout{config};
    static constexpr int kSteps = ptx::kMmasPerBlock;
    static constexpr int kSubtiles = kTiling.subtiles();
    static constexpr int kAccumulators = kTiling.width / 2;
    // The partials form up to two sets. A set's wgmmas are one *group*: they are committed and waited for together.
    static constexpr int kSets = smaller(kTiling.unroll, 2);
    static constexpr int kGroupSteps = kTiling.partials / kSets;
    static constexpr int kBlockGroups = kSteps / kGroupSteps * kSubtiles;
    static_assert(!kTiling.overlaps_epilogue && kSteps % kGroupSteps == 0);
    static_assert(kSubtiles == 1 || (kGroupSteps == 1 && !kTiling.swap_ab()));

    using Set = float[kGroupSteps][kAccumulators];

    static constexpr int first_step_of(int group) { return group % kBlockGroups / kSubtiles * kGroupSteps; }

    [[nodiscard]] DEVICE_INLINE bool can_apply_in_turn(const Stage& stage) const {
        if constexpr (config.applies_scales_in_turn()) {
            const u32 is_moderate = ptx::load_shared_32(stage.header + kLayout.moderate);
            return uniform(is_right_packed_ && is_moderate != 0);
        }
        return false;
    }

    // The loop is not unrolled, so that each sum stays in one register. Otherwise ptxas moves them about, and puts
    // nearly half into the register bank of their partial.
    DEVICE_INLINE void add_block(Accumulator<config>& accumulator) {
        const Stage stage = stages_.acquire();
        const bool in_turn = can_apply_in_turn(stage);
        const auto add_steps = [&](auto right_first) {
            constexpr bool kRightFirst = right_first != 0;
            u32 header = stage.header;
#pragma unroll 1
            for (int step = 0; step < kSteps; step += kGroupSteps, header += kGroupSteps * kLayout.step_bytes) {
                Scales scales[kGroupSteps];
                Set set;
                unrolled<kSubtiles>([&](auto subtile) {
                    auto& sum = accumulator.subtile(subtile);
                    constexpr int kSubtile = subtile;
                    unrolled<kGroupSteps>(
                        [&](auto i) { scales[i].template read<kSubtile>(header + i * kLayout.step_bytes, offsets_); });
                    multiply<kSubtile>(set, stage, step);
                    if constexpr (kGroupSteps == kSteps) {
                        stages_.look_ahead();
                        if constexpr (config.fp4()) {
                            ptx::fence_proxy_async();
                        }
                    }
                    ptx::wgmma_wait<0>();
                    unrolled<kGroupSteps>([&](auto i) { ptx::pin(set[i]); });
                    if constexpr (kGroupSteps == kSteps) {
                        stages_.release(stage);
                    }
                    unrolled<kGroupSteps>([&](auto i) { scales[i].template promote<kSubtile, kRightFirst>(sum, set[i]); });
                    ptx::pin(sum);
                });
            }
        };
        if (in_turn) {
            add_steps(Index<config.applies_scales_in_turn()>{});
        } else {
            add_steps(Index<0>{});
        }
        if constexpr (kGroupSteps < kSteps) {
            if constexpr (config.fp4()) {
                ptx::fence_proxy_async();
            }
            stages_.release(stage);
        }
    }

    // It ends with no wgmma in flight, because ptxas serialises them all if one of two sets crosses a loop's back edge.
    template <int kBlocks>
    DEVICE_INLINE void add_blocks(Accumulator<config>& accumulator) {
        constexpr int kGroups = kBlocks * kBlockGroups;
        Stage stages[kBlocks];
        Set sets[kSets];
        Scales scales[kGroupSteps];
        bool in_turn = false;

        const auto acquire = [&](auto group) {
            if constexpr (group % kBlockGroups == 0) {
                stages[group / kBlockGroups] = stages_.acquire();
            }
        };
        const auto start = [&](auto group) {
            multiply<group % kSubtiles>(sets[group % kSets], stages[group / kBlockGroups], first_step_of(group));
        };

        unrolled<kGroups>([&](auto group) {
            constexpr int kSubtile = group % kSubtiles;
            constexpr bool kStartsItself = group == 0 || kSets == 1;
            constexpr bool kOverlaps = kSets == 2 && group + 1 < kGroups;
            constexpr bool kEndsBlock = (group + 1) % kBlockGroups == 0;
            constexpr int kFirstStep = first_step_of(group);
            const Stage& stage = stages[group / kBlockGroups];
            if constexpr (kStartsItself) {
                acquire(group);
            }
            unrolled<kGroupSteps>([&](auto i) {
                scales[i].template read<kSubtile>(stage.header + (kFirstStep + i) * kLayout.step_bytes, offsets_);
            });
            if constexpr (kStartsItself) {
                start(group);
            }
            if constexpr (kOverlaps) {
                acquire(Index<group + 1>{});
                start(Index<group + 1>{});
            }
            if constexpr (group % kBlockGroups == 0) {
                in_turn = can_apply_in_turn(stage);
            }
            if constexpr (group + 1 == kGroups || (group + kSets < kGroups && (group + kSets) % kBlockGroups == 0)) {
                stages_.look_ahead();
            }
            if constexpr (kEndsBlock && config.fp4()) {
                ptx::fence_proxy_async();  // TMA will overwrite the codes that were read
            }

            Set& set = sets[group % kSets];
            auto& sum = accumulator.subtile(kSubtile);
            ptx::wgmma_wait<kOverlaps ? 1 : 0>();
            unrolled<kGroupSteps>([&](auto i) { ptx::pin(set[i]); });
            if constexpr (kEndsBlock) {
                stages_.release(stage);
            }
            if (in_turn) {
                unrolled<kGroupSteps>([&](auto i) { scales[i].template promote<kSubtile, true>(sum, set[i]); });
            } else {
                unrolled<kGroupSteps>([&](auto i) { scales[i].template promote<kSubtile>(sum, set[i]); });
            }
            ptx::pin(sum);  // or ptxas sinks the FMAs below the next wgmma, which keeps these partials live
        });
    }

    template <int kSubtile>
    DEVICE_INLINE void multiply(Set& set, const Stage& stage, int first_step) const {
        if constexpr (config.fp4()) {
            u32 weights[kGroupSteps][4];
            unrolled<kGroupSteps>([&](auto i) { read_codes(weights[i], stage, first_step + i); });
            unrolled<kGroupSteps>([&](auto i) { expand(weights[i]); });
            ptx::wgmma_fence();
            unrolled<kGroupSteps>([&](auto i) {
                Mma::template run<false>(set[i], weights[i], ptx::descriptor(stage.handle + kLayout.a / 16, first_step + i));
            });
        } else {
            const u32 left = ptx::handle_of_row(stage.handle, first_row_ + kTiling.left_part(kSubtile) * kMmaRows);
            const u32 right =
                ptx::handle_of_row(stage.handle, kTiling.left_rows() + kTiling.right_part(kSubtile) * kTiling.width);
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
    bool is_right_packed_;
    int first_row_;  // of the warpgroup
    typename Scales::Offsets offsets_;
    ptx::Fp4Table table_;
    u32 codes_ = 0;  // the offset of this thread's first FP4 codes in a tile
};

}  // namespace gemmsmith::sm90
