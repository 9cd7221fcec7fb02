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
    // Rows come first in the grid. If two slots do share an expert, their CTAs then read it from L2 together.
    DEVICE_INLINE explicit SlotGemm(const SlotParams& params)
        : params_(params),
          list_(*reinterpret_cast<SlotList*>(shared_memory + params.layout.list)),
          row_(static_cast<int>(static_cast<u32>(ptx::cluster_index()) % params.m)),
          column_(static_cast<int>(static_cast<u32>(ptx::cluster_index()) / params.m) * kTiling.n()) {}

    DEVICE_INLINE void run() const {
        const int warp = warp_index();
        StageRing<config>::init_barriers(params_.layout.a_codes, 1);
        if (warp == kLoader) {
            if (lane_index() == 0) {
                ptx::prefetch_map(params_.b.codes);
                ptx::prefetch_map(params_.b.scales);
                barrier_at(list_.delivered).init(1);
                barrier_at(list_.finished).init(kTiling.consumer_warps());
            }
            __syncwarp();
            list_slots();
        }
        ptx::publish_barriers();
        __syncthreads();
        if (splits()) {
            ptx::cluster_arrive();
        }
        if (warp == kLoader) {
            if (ptx::elect_one()) {
                load_weights();
            }
            __syncwarp();
            wait_for_cluster();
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
    static_assert(kTiling.width == 8 && kTiling.subtiles == 1);

    [[nodiscard]] DEVICE_INLINE bool splits() const { return kSums && params_.split > 1; }
    [[nodiscard]] DEVICE_INLINE int k_blocks() const { return ceil_div(static_cast<u32>(params_.k), u32{kScaleBlock}); }
    [[nodiscard]] DEVICE_INLINE Watchdog watchdog() const { return {barrier_at(list_.finished), params_.watchdog_ms}; }

    // Returns once the first CTA's barrier is initialised. Every warp must call it, or the cluster barrier hangs.
    DEVICE_INLINE void wait_for_cluster() const {
        if (splits()) {
            ptx::cluster_wait();
        }
    }

    // The local expert of one of a token's choices, or -1.
    [[nodiscard]] DEVICE_INLINE int expert_of(int token, int choice) const {
        const Slots& slots = params_.slots;
        i64 number = ptx::load_integer(slots.indices.at(token, choice), slots.indices.type);
        if (number < 0 || number >= slots.numbers) {
            return -1;
        }
        if (slots.expert_map.data != nullptr) {
            number = ptx::load_integer(slots.expert_map.at(0, number), slots.expert_map.type);
        }
        return number >= 0 && number < params_.experts ? static_cast<int>(number) : -1;
    }

    // The second GEMM starts only after the first has passed its PDL wait, when the routing and the weights are
    // complete. So it fills its stages while the first still runs.
    DEVICE_INLINE void list_slots() const {
        const Slots& slots = params_.slots;
        if (params_.constant_routing) {
            ptx::fence_gpu();  // L1 may hold what an earlier call kept at these addresses
        } else {
            ptx::pdl_wait_then_trigger(params_.pdl_trigger);
        }
        const int token = kSums ? row_ : row_ / slots.top_k;
        const int choice = kSums ? lane_index() : row_ - token * slots.top_k;
        int expert = -1;
        u32 weight = 0;
        if (lane_index() < (kSums ? slots.top_k : 1)) {
            weight = kSums ? ptx::load_bits(slots.weights.at(token, choice), slots.weights.type) : 0;
            expert = expert_of(token, choice);
        }
        const u32 local = __ballot_sync(kAllLanes, expert >= 0);
        if (expert >= 0) {
            list_.slots[__popc(local & ((1U << lane_index()) - 1))] = {
                .expert = expert,
                .source_row = kSums ? token * slots.top_k + choice : token,
                .weight = ptx::to_float(weight, slots.weights.type)};
        }
        if (lane_index() == 0) {
            const int split = kSums ? params_.split : 1;
            list_.count = __popc(local);
            list_.first = ceil_div(list_.count * ptx::cluster_rank(), split);
            list_.end = ceil_div(list_.count * (ptx::cluster_rank() + 1), split);
        }
    }

    DEVICE_INLINE void load_weights() const {
        StageRing<config> ring(params_.layout.a_codes);
        const int end = list_.end;
#pragma unroll 1
        for (int slot = list_.first; slot < end; ++slot) {
            const WeightTile<config> weights(params_.b, column_, params_.n, list_.slots[slot].expert);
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
            const ListedSlot& slot = list_.slots[first_slot + earlier];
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
        const int first = uniform(list_.first);
        const int end = uniform(list_.end);
        ptx::pdl_wait_then_trigger(params_.pdl_trigger);
        quantize_rows(first, end - first);
        wait_for_cluster();

        const ResidentRow a{ptx::tile_handle(shared_base() + params_.layout.a_codes),
                            shared_base() + params_.layout.a_scales};
        MainLoop<config, Mma, ResidentRow> main_loop(params_.layout.a_codes, warp, a);
#pragma unroll 1
        for (int slot = first; slot < end; ++slot) {
            Accumulator<config> accumulator;
            main_loop.run(accumulator, k_blocks(), 1);
            // The tile's one row is in every fourth lane, which has two of its columns.
            const float low = accumulator.values[0];
            const float high = accumulator.values[2];
            if (lane_index() % 4 == 0) {
                if constexpr (kSums) {
                    deliver(slot, ptx::pack_pair<DType::kBF16>(low, high));
                } else {
                    store(low, high);
                }
            }
            __syncwarp();
        }
        if (kSums && ptx::cluster_rank() == 0) {
            add_up(end);
        }
    }

    [[nodiscard]] DEVICE_INLINE u32 result_of(int slot) const {
        return shared_base() + params_.layout.results + slot * kThreads + threadIdx.x;
    }

    // In the first CTA, the thread that reads a result back is the one that would have computed it.
    DEVICE_INLINE void deliver(int slot, u32 pair) const {
        if (ptx::cluster_rank() == 0) {
            ptx::store_shared(result_of(slot), __uint_as_float(pair));
        } else {
            ptx::send_to_cta(ptx::address_in_cta(result_of(slot), 0), pair,
                             ptx::address_in_cta(barrier_at(list_.delivered).address, 0));
        }
    }

    DEVICE_INLINE void add_up(int own_slots) const {
        const int count = list_.count;
        if (count > own_slots) {
            const ptx::Barrier delivered = barrier_at(list_.delivered);
            if (threadIdx.x == 0) {
                delivered.arrive_expecting((count - own_slots) * kThreads);
            }
            __syncwarp();
            delivered.wait_for_cluster(0);
        }
        if (lane_index() % 4 == 0) {
            float low = 0;
            float high = 0;
#pragma unroll 4
            for (int slot = 0; slot < count; ++slot) {
                const u32 pair = ptx::load_shared_32(result_of(slot));
                low += __uint_as_float(pair << 16);
                high += __uint_as_float(pair & 0xffff0000);
            }
            store(low, high);
        }
        __syncwarp();
    }

    DEVICE_INLINE void store(float low, float high) const {
        const int column = column_ + static_cast<int>(threadIdx.x / 32) * prepacked::kSlabRows + lane_index() / 4;
        ptx::store_element_if<config.epilogue.d>(column < params_.n, params_.d.at(row_, column), low);
        ptx::store_element_if<config.epilogue.d>(column < params_.n, params_.d.at(row_, column + 8), high);
    }

    const SlotParams& params_;
    SlotList& list_;
    int row_;  // of d: a slot, or with kSums a token
    int column_;
};

template <const Config& config, template <int> typename Mma>
DEVICE_INLINE void slot_gemm(const SlotParams& params) {
    SlotGemm<config, Mma>(params).run();
}

}  // namespace gemmsmith::sm90::packed
