// The two GEMMs of an expert layer for a few tokens, as in kernels/sm90/gemm/slot_gemm.cuh, on prepacked weights.
//
//     Schedule::kSlots        a CTA computes one tile of one slot's gate and up, and quantises the token itself
//     Schedule::kSummedSlots  a cluster computes one tile of one token's result. Its CTAs divide the token's slots and
//                             apply the gate to them, and the first adds up their BF16 results in order
//
// The bits are those of the grouped GEMMs and the small kernels around them. A CTA is its consumers and a loader warp.
#pragma once

#include "kernels/sm90/packed/gated_row.cuh"
#include "kernels/sm90/packed/main_loop.cuh"
#include "kernels/sm90/packed/producers.cuh"
#include "kernels/sm90/packed/slot_params.h"
#include "kernels/sm90/slot_cta.cuh"

namespace gemmsmith::sm90::packed {

// For an a of one row that stays in shared memory, with no swizzle.
struct ResidentRow {
    u32 handle;
    u32 scale;

    [[nodiscard]] DEVICE_INLINE u64 descriptor(u32 /*stage*/, int step) const {
        return ptx::unswizzled_descriptor(handle + 2 * step, 1);
    }
    [[nodiscard]] DEVICE_INLINE u32 scales(u32 /*stage*/) const { return scale; }
    DEVICE_INLINE void advance() {
        handle += kScaleBlock / 16;
        scale += 8;
    }
};

template <const Config& config, template <int> typename Mma>
class SlotGemm {
public:
    DEVICE_INLINE explicit SlotGemm(const SlotParams& params)
        : params_(params), cta_(params.layout.list, params.layout.results, params.m, params.split) {}

    DEVICE_INLINE void run() const {
        const int warp = warp_index();
        StageRing<config>::init_barriers(params_.layout.a_codes, 1);
        if (warp == kLoader) {
            if (lane_index() == 0) {
                ptx::prefetch_map(params_.b.codes);
                ptx::prefetch_map(params_.b.scales);
                cta_.init_barriers();
            }
            __syncwarp();
            cta_.list_slots(params_.slots, params_.experts, params_.constant_routing, params_.pdl_trigger);
        }
        ptx::publish_barriers();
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
    static constexpr int kThreads = 32 * kTiling.consumer_warps();
    static_assert(kTiling.width == 8 && kTiling.n() == kSlotTileColumns);

    [[nodiscard]] DEVICE_INLINE int k_blocks() const { return ceil_div(static_cast<u32>(params_.k), u32{kScaleBlock}); }
    [[nodiscard]] DEVICE_INLINE Watchdog watchdog() const { return cta_.watchdog(params_.watchdog_ms); }

    DEVICE_INLINE void load_weights() const {
        StageRing<config> ring(params_.layout.a_codes);
        const int end = cta_.list().end;
#pragma unroll 1
        for (int slot = cta_.list().first; slot < end; ++slot) {
            const WeightTile<config> weights(params_.b, cta_.column(), params_.n, cta_.list().slots[slot].expert);
#pragma unroll 1
            for (int block = 0; block < k_blocks(); ++block) {
                watchdog().wait(ring.empty(), ring.empty_parity());
                weights.load(ring, block, block == 0);
                ring.advance();
            }
        }
    }

    struct Loaded {
        Bf16Run values;  // zeros past the end of K
        Bf16Run ups;
        float weight = 1;
    };

    [[nodiscard]] DEVICE_INLINE Loaded load_block(int first_slot, int index, bool exists) const {
        const int earlier = kSums ? index / k_blocks() : 0;
        const int column = (index - earlier * k_blocks()) * kScaleBlock + lane_index() % kBlockLanes * kLaneValues;
        Loaded loaded;
        if (exists) {
            const ListedSlot& slot = cta_.list().slots[first_slot + earlier];
            const u8* from = params_.source.at(slot.source_row, column);
            loaded.weight = slot.weight;
#pragma unroll
            for (int half = 0; half < 2 && column < params_.k; ++half) {
                loaded.values.vectors[half] = ptx::load_global_128(from + 16 * half);
                if (kSums && params_.gate.has_up()) {
                    loaded.ups.vectors[half] = ptx::load_global_128(from + 2 * i64{params_.k} + 16 * half);
                }
            }
        }
        return loaded;
    }

    DEVICE_INLINE void quantize_block(const Loaded& loaded, int index, bool exists) const {
        u32 codes[4];
        float scale = 0;
        if constexpr (kSums) {
            scale = quantize_gated(loaded.values, loaded.ups, params_.gate, loaded.weight, params_.ue8m0, codes);
        } else {
            float values[kLaneValues];
#pragma unroll
            for (int i = 0; i < kLaneValues; ++i) {
                values[i] = loaded.values[i];
            }
            scale = ptx::quantize_block<kBlockLanes>(values, codes, params_.ue8m0);
        }
        if (exists) {
            const int lane = lane_index() % kBlockLanes;
            ptx::store_shared_words(shared_base() + params_.layout.a_codes + index * kScaleBlock + lane * kLaneValues,
                                    codes);
            if (lane == 0) {
                ptx::store_shared(shared_base() + params_.layout.a_scales + 8 * index, scale);
            }
        }
    }

    DEVICE_INLINE void quantize_rows(int first_slot, int slots) const {
        constexpr int kBlocksAtOnce = kThreads / kBlockLanes;
        constexpr int kBatch = kSums ? 2 : 4;  // the blocks whose loads a thread has in flight
        const int count = slots * k_blocks();
#pragma unroll 1
        for (int first = 0; first < count; first += kBatch * kBlocksAtOnce) {
            const int own = first + static_cast<int>(threadIdx.x) / kBlockLanes;
            Loaded loaded[kBatch];
            unrolled<kBatch>([&](auto i) {
                loaded[i] = load_block(first_slot, own + i * kBlocksAtOnce, own + i * kBlocksAtOnce < count);
            });
            unrolled<kBatch>([&](auto i) {
                if (first + i * kBlocksAtOnce < count) {
                    quantize_block(loaded[i], own + i * kBlocksAtOnce, own + i * kBlocksAtOnce < count);
                }
            });
        }
        ptx::fence_proxy_async();
        ptx::sync_at_barrier<kThreads>(1);
    }

    DEVICE_INLINE void consume(int warp) const {
        const int first = uniform(cta_.list().first);
        const int end = uniform(cta_.list().end);
        ptx::pdl_wait_then_trigger(params_.pdl_trigger);
        quantize_rows(first, end - first);
        cta_.wait_for_cluster();

        const ResidentRow a{ptx::tile_handle(shared_base() + params_.layout.a_codes),
                            shared_base() + params_.layout.a_scales};
        MainLoop<config, Mma, ResidentRow> main_loop(params_.layout.a_codes, warp, a);
        const auto multiply = [&](int /*slot*/) {
            Accumulator<config> accumulator;
            main_loop.run(accumulator, k_blocks(), 1);
            return float2{accumulator.values[0], accumulator.values[2]};
        };
        cta_.compute(first, end, multiply, [&](int column, float2 values) {
            ptx::store_element_if<config.epilogue.d>(column < params_.n, params_.d.at(cta_.row(), column), values.x);
            ptx::store_element_if<config.epilogue.d>(column < params_.n, params_.d.at(cta_.row(), column + 8),
                                                     values.y);
        });
    }

    const SlotParams& params_;
    SlotCta<kSums> cta_;
};

template <const Config& config, template <int> typename Mma>
DEVICE_INLINE void slot_gemm(const SlotParams& params) {
    SlotGemm<config, Mma>(params).run();
}

}  // namespace gemmsmith::sm90::packed
