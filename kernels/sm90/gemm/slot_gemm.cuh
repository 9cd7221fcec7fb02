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

#include "kernels/generic/watchdog.cuh"
#include "kernels/ptx/lanes.cuh"
#include "kernels/sm90/gemm/prologue.cuh"
#include "kernels/sm90/gemm/scaled_main_loop.cuh"
#include "kernels/sm90/gemm/swap_ab_epilogue.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config, typename Mma>
class SlotGemm {
public:
    // Rows come first in the grid. If two slots do share an expert, their CTAs then read it from L2 together.
    DEVICE_INLINE explicit SlotGemm(const GemmParams& params)
        : params_(params),
          list_(*reinterpret_cast<SlotList*>(shared_memory + params.layout.control)),
          row_(static_cast<int>(static_cast<u32>(ptx::cluster_index()) % params.schedule.m)),
          column_(static_cast<int>(static_cast<u32>(ptx::cluster_index()) / params.schedule.m) * kTiling.n()) {}

    DEVICE_INLINE void run() const {
        const int warp = warp_index();
        if (ptx::elect_one()) {
            set_up(warp);
        }
        __syncwarp();
        if (warp == kLoader) {
            list_slots();
        }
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
    static_assert(kTiling.n() * 2 == kSlotResultBytes);

    [[nodiscard]] DEVICE_INLINE bool splits() const { return kSums && params_.schedule.split_k > 1; }
    [[nodiscard]] DEVICE_INLINE Watchdog watchdog() const { return {barrier_at(list_.finished), params_.watchdog_ms}; }

    // Returns once the first CTA's barrier is initialised. Every warp must call it, or the cluster barrier hangs.
    DEVICE_INLINE void wait_for_cluster() const {
        if (splits()) {
            ptx::cluster_wait();
        }
    }

    DEVICE_INLINE void set_up(int warp) const {
        if (warp == kLoader) {
            ptx::prefetch_map(params_.b);
        }
        StageRing<config>::init_barriers(params_, warp);
        if (warp == 0) {
            barrier_at(list_.delivered).init(1);
            barrier_at(list_.finished).init(kTiling.consumer_warps());
        }
        ptx::publish_barriers();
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
        return number >= 0 && number < params_.schedule.groups ? static_cast<int>(number) : -1;
    }

    // The second GEMM starts only after the first has passed its PDL wait, when the routing and the weights are
    // complete. So it fills its stages while the first still runs.
    DEVICE_INLINE void list_slots() const {
        const Slots& slots = params_.slots;
        if (params_.constant_layout) {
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
            const int split = kSums ? params_.schedule.split_k : 1;
            list_.count = __popc(local);
            list_.first = ceil_div(list_.count * ptx::cluster_rank(), split);
            list_.end = ceil_div(list_.count * (ptx::cluster_rank() + 1), split);
        }
    }

    DEVICE_INLINE void load_weights() const {
        constexpr StageLayout kLayout{config};
        StageRing<config> ring(params_);
        const int end = list_.end;
#pragma unroll 1
        for (int slot = list_.first; slot < end; ++slot) {
            const int expert = list_.slots[slot].expert;
#pragma unroll 1
            for (int block = 0; block < params_.schedule.k_blocks; ++block) {
                watchdog().wait(ring.empty(), ring.parity() ^ 1);
                ptx::tma_load(16 * ring.tiles(), params_.b, {block * kBlockBytes, column_, expert}, ring.full(),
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
            const ListedSlot& slot = list_.slots[first + earlier];
            return RowBlock{.source = prologue.source + slot.source_row * prologue.row_stride,
                            .source_block = block,
                            .row = 0,
                            .block = index,
                            .weight = slot.weight,
                            .b_scale = params_.b_scales.at(slot.expert, column_ / kScaleRows, block)};
        });
    }

    // Starts the loads that would otherwise wait for memory after the PDL wait.
    DEVICE_INLINE void prefetch_scales(int first, int end) const {
        const int slot = first + static_cast<int>(threadIdx.x / 4);
        if (slot < end) {
            const int row = config.has_column_scale() ? column_ + lane_index() % 4 * (kTiling.n() - 1) / 3 : column_;
            const int block = lane_index() % 4 * (params_.schedule.k_blocks - 1) / 3;
            const int scale_row = smaller(row, params_.schedule.n - 1) / (config.has_column_scale() ? 1 : kScaleRows);
            ptx::prefetch_line(params_.b_scales.at(list_.slots[slot].expert, scale_row, block));
        }
    }

    DEVICE_INLINE void consume(int warp) const {
        const int first = uniform(list_.first);
        const int end = uniform(list_.end);
        prefetch_scales(first, end);
        ptx::pdl_wait_then_trigger(params_.pdl_trigger);
        quantize_rows(first, end);
        wait_for_cluster();

        ResidentStageReader<config> stages(params_);
        ScaledMainLoop<config, Mma, ResidentStageReader<config>> main_loop(stages, warp);
        SwapABEpilogue<config> epilogue(params_, warp, params_.layout.staging);
#pragma unroll 1
        for (int slot = first; slot < end; ++slot) {
            Accumulator<config> accumulator;
            main_loop.run(accumulator, params_.schedule.k_blocks, epilogue, [] {});
            if constexpr (config.has_column_scale()) {
                epilogue.apply_epilogue(accumulator, {.column = column_, .group = list_.slots[slot].expert});
            }
            // The tile's one row is in every fourth lane, which has two of its columns.
            const float low = accumulator.values[0][0];
            const float high = accumulator.values[0][2];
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
        return shared_base() + params_.layout.reduction_buffer + slot * kSlotResultBytes + threadIdx.x;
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
                delivered.arrive_expecting((count - own_slots) * kSlotResultBytes);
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
        constexpr int kBytes = config.d_bytes();
        const int column = column_ + static_cast<int>(threadIdx.x / 32) * kWarpRows + lane_index() / 4;
        u8* to = params_.output.d_row(0, row_) + i64{column} * kBytes;
        ptx::store_element_if<config.epilogue.d>(column < params_.schedule.n, to, low);
        ptx::store_element_if<config.epilogue.d>(column + 8 < params_.schedule.n, to + 8 * kBytes, high);
    }

    const GemmParams& params_;
    SlotList& list_;
    int row_;  // of d: a slot, or with kSums a token
    int column_;
};

template <const GemmConfig& config, typename Mma>
DEVICE_INLINE void slot_gemm(const GemmParams& params) {
    SlotGemm<config, Mma>(params).run();
}

}  // namespace gemmsmith::sm90
