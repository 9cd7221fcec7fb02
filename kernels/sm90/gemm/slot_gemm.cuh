// The two GEMMs of an expert layer for a few tokens. Slots then rarely share an expert, so nothing is sorted or
// gathered: each slot is a GEMM with one row, whose prologue quantises that row.
//
//     Schedule::kSlots        a CTA computes one tile of one slot's gate and up
//     Schedule::kSummedSlots  a cluster computes one tile of one token's result. Its CTAs divide the token's slots, and
//                             the first adds up the slots' results in order
//
// So `split_k` counts the CTAs that share a token's slots. A slot's own K is never split, and its result is rounded to
// BF16 before it is added. So the bits are those of the grouped GEMMs and the combine kernel, which serve more tokens.
//
// A CTA is one consumer warpgroup and a loader warp. It is not persistent: the hardware hands out the tiles, and a CTA
// whose slots name no local expert ends at once.
#pragma once

#include "kernels/sm90/gemm/prologue.cuh"
#include "kernels/sm90/gemm/scaled_main_loop.cuh"
#include "kernels/sm90/gemm/swap_ab_epilogue.cuh"
#include "kernels/sm90/slot_cta.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config, typename Mma>
class SlotGemm {
public:
    DEVICE_INLINE explicit SlotGemm(const GemmParams& params)
        : params_(params),
          cta_(params.layout.control, params.layout.reduction_buffer, params.schedule.m, params.schedule.split_k) {}

    DEVICE_INLINE void run() const {
        const int warp = warp_index();
        if (ptx::elect_one()) {
            set_up(warp);
        }
        __syncwarp();
        if (warp == kLoader) {
            cta_.list_slots(params_.slots, params_.schedule.groups, params_.constant_layout, params_.pdl_trigger);
        }
        cta_.end_set_up();
        if (warp == kLoader) {
            if (ptx::elect_one()) {
                load_weights();
            }
            __syncwarp();
            cta_.wait_for_cluster();
            watchdog().watch();
        } else {
            consume(warp);
            watchdog().report_finished();
        }
    }

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr bool kSums = config.schedule == Schedule::kSummedSlots;
    static constexpr int kLoader = kTiling.consumer_warps();
    static_assert(kTiling.n() == kSlotTileColumns);

    [[nodiscard]] DEVICE_INLINE Watchdog watchdog() const { return cta_.watchdog(params_.watchdog_ms); }

    DEVICE_INLINE void set_up(int warp) const {
        if (warp == kLoader) {
            ptx::prefetch_map(params_.b);
        }
        StageRing<config>::init_barriers(params_, warp);
        if (warp == 0) {
            cta_.init_barriers();
        }
        ptx::publish_barriers();
    }

    DEVICE_INLINE void load_weights() const {
        constexpr StageLayout kLayout{config};
        StageRing<config> ring(params_);
        const int end = cta_.list().end;
#pragma unroll 1
        for (int slot = cta_.list().first; slot < end; ++slot) {
            const int expert = cta_.list().slots[slot].expert;
#pragma unroll 1
            for (int block = 0; block < params_.schedule.k_blocks; ++block) {
                watchdog().wait(ring.empty(), ring.parity() ^ 1);
                ptx::tma_load(16 * ring.tiles(), params_.b, {block * kBlockBytes, cta_.column(), expert}, ring.full(),
                              params_.b_policy);
                ring.full().arrive_expecting(kLayout.tile_bytes);
                ring.advance();
            }
        }
    }

    // The resident a is one row: those of the CTA's slots, one after another.
    DEVICE_INLINE void quantize_rows(int first, int end) const {
        const PrologueParams& prologue = params_.prologue;
        const int blocks = params_.schedule.k_blocks;
        Prologue<config>(params_).run((end - first) * blocks, [&](int index) {
            const int earlier = kSums ? prologue.divisor.divide(index) : 0;
            const int block = index - earlier * blocks;
            const ListedSlot& slot = cta_.list().slots[first + earlier];
            return RowBlock{.source = prologue.source + slot.source_row * prologue.row_stride,
                            .source_block = block,
                            .row = 0,
                            .block = index,
                            .weight = slot.weight,
                            .b_scale = params_.b_scales.at(slot.expert, cta_.column() / kScaleRows, block)};
        });
    }

    // Starts the loads that would otherwise wait for memory after the PDL wait.
    DEVICE_INLINE void prefetch_scales(int first, int end) const {
        const int slot = first + static_cast<int>(threadIdx.x / 4);
        if (slot < end) {
            const int row =
                config.has_column_scale() ? cta_.column() + lane_index() % 4 * (kTiling.n() - 1) / 3 : cta_.column();
            const int block = lane_index() % 4 * (params_.schedule.k_blocks - 1) / 3;
            const int scale_row = smaller(row, params_.schedule.n - 1) / (config.has_column_scale() ? 1 : kScaleRows);
            ptx::prefetch_line(params_.b_scales.at(cta_.list().slots[slot].expert, scale_row, block));
        }
    }

    DEVICE_INLINE void consume(int warp) const {
        const int first = uniform(cta_.list().first);
        const int end = uniform(cta_.list().end);
        prefetch_scales(first, end);
        ptx::pdl_wait_then_trigger(params_.pdl_trigger);
        quantize_rows(first, end);
        cta_.wait_for_cluster();

        ResidentStageReader<config> stages(params_);
        ScaledMainLoop<config, Mma, ResidentStageReader<config>> main_loop(stages, warp);
        SwapABEpilogue<config> epilogue(params_, warp, params_.layout.staging);
        const auto multiply = [&](int slot) {
            Accumulator<config> accumulator;
            main_loop.run(accumulator, params_.schedule.k_blocks, epilogue, [] {});
            if constexpr (config.has_column_scale()) {
                epilogue.apply_epilogue(accumulator,
                                        {.column = cta_.column(), .group = cta_.list().slots[slot].expert});
            }
            return float2{accumulator.values[0][0], accumulator.values[0][2]};
        };
        cta_.compute(first, end, multiply, [&](int column, float2 values) {
            u8* to = params_.output.d_row(0, cta_.row()) + i64{column} * config.d_bytes();
            ptx::store_element_if<config.epilogue.d>(column < params_.schedule.n, to, values.x);
            ptx::store_element_if<config.epilogue.d>(column + 8 < params_.schedule.n, to + 8 * config.d_bytes(),
                                                     values.y);
        });
    }

    const GemmParams& params_;
    SlotCta<kSums> cta_;
};

template <const GemmConfig& config, typename Mma>
DEVICE_INLINE void slot_gemm(const GemmParams& params) {
    SlotGemm<config, Mma>(params).run();
}

}  // namespace gemmsmith::sm90
