// What the slot GEMMs for FP8 and for prepacked weights have in common: which slots and which tile a CTA takes, and how
// a cluster adds up a token's slots. kernels/sm90/gemm/slot_gemm.cuh describes the scheme.
#pragma once

#include "kernels/generic/watchdog.cuh"
#include "kernels/ptx/convert.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/sm90/shared_memory.cuh"
#include "kernels/sm90/slot_list.h"

namespace gemmsmith::sm90 {

// With kSums a row of d is a token, whose slots `split` CTAs share. Otherwise it is a slot.
template <bool kSums>
class SlotCta {
public:
    static constexpr int kConsumerWarps = 4;

    // `list` and `results` are offsets in shared memory. Rows come first in the grid. If two slots do share an expert,
    // their CTAs then read it from L2 together.
    DEVICE_INLINE SlotCta(int list, int results, int rows, int split)
        : list_(*reinterpret_cast<SlotList*>(shared_memory + list)),
          results_(results),
          split_(kSums ? split : 1),
          row_(static_cast<int>(static_cast<u32>(ptx::cluster_index()) % rows)),
          column_(static_cast<int>(static_cast<u32>(ptx::cluster_index()) / rows) * kSlotTileColumns) {}

    [[nodiscard]] DEVICE_INLINE const SlotList& list() const { return list_; }
    [[nodiscard]] DEVICE_INLINE int row() const { return row_; }
    [[nodiscard]] DEVICE_INLINE int column() const { return column_; }
    [[nodiscard]] DEVICE_INLINE Watchdog watchdog(int milliseconds) const {
        return {barrier_at(list_.finished), milliseconds};
    }

    // For one thread.
    DEVICE_INLINE void init_barriers() const {
        barrier_at(list_.delivered).init(1);
        barrier_at(list_.finished).init(kConsumerWarps);
    }

    // For one warp. The second GEMM starts only after the first has passed its PDL wait, when the routing and the
    // weights are complete. So its routing `is_constant`, and it fills its stages while the first still runs.
    DEVICE_INLINE void list_slots(const Slots& slots, int experts, bool is_constant, bool pdl_trigger) const {
        if (is_constant) {
            ptx::fence_acquire();  // L1 may hold what an earlier call kept at these addresses
        } else {
            ptx::pdl_wait_then_trigger(pdl_trigger);
        }
        const int token = kSums ? row_ : row_ / slots.top_k;
        const int choice = kSums ? lane_index() : row_ - token * slots.top_k;
        int expert = -1;
        u32 weight = 0;
        if (lane_index() < (kSums ? slots.top_k : 1)) {
            weight = kSums ? ptx::load_bits(slots.weights.at(token, choice), slots.weights.type) : 0;
            expert = local_expert(slots, experts, token, choice);
        }
        const u32 local = __ballot_sync(kAllLanes, expert >= 0);
        if (expert >= 0) {
            list_.slots[__popc(local & ((1U << lane_index()) - 1))] = {
                .expert = expert,
                .source_row = kSums ? token * slots.top_k + choice : token,
                .weight = ptx::to_float(weight, slots.weights.type)};
        }
        if (lane_index() == 0) {
            list_.count = __popc(local);
            list_.first = ceil_div(list_.count * ptx::cluster_rank(), split_);
            list_.end = ceil_div(list_.count * (ptx::cluster_rank() + 1), split_);
        }
    }

    // Every warp must call both, or the cluster barrier hangs. After the second, the first CTA's barrier is
    // initialised.
    DEVICE_INLINE void end_set_up() const {
        __syncthreads();
        if (split_ > 1) {
            ptx::cluster_arrive();
        }
    }
    DEVICE_INLINE void wait_for_cluster() const {
        if (split_ > 1) {
            ptx::cluster_wait();
        }
    }

    // For the consumers. multiply(slot) gives values 0 and 2 of that slot's accumulator: the tile's one row is in every
    // fourth lane, which has two of its columns, 8 apart. Those lanes call store(the first column, the two values).
    DEVICE_INLINE void compute(int first, int end, const auto& multiply, const auto& store) const {
        const int column = column_ + static_cast<int>(threadIdx.x / 32) * 16 + lane_index() / 4;
#pragma unroll 1
        for (int slot = first; slot < end; ++slot) {
            const float2 result = multiply(slot);
            if (lane_index() % 4 == 0) {
                if constexpr (kSums) {
                    deliver(slot, ptx::pack_pair<DType::kBF16>(result.x, result.y));
                } else {
                    store(column, result);
                }
            }
            __syncwarp();
        }
        if (kSums && ptx::cluster_rank() == 0) {
            wait_for_results(end);
            if (lane_index() % 4 == 0) {
                store(column, sum_of_results());
            }
            __syncwarp();
        }
    }

private:
    // Or -1.
    [[nodiscard]] DEVICE_INLINE static int local_expert(const Slots& slots, int experts, int token, int choice) {
        i64 number = ptx::load_integer(slots.indices.at(token, choice), slots.indices.type);
        if (number < 0 || number >= slots.numbers) {
            return -1;
        }
        if (slots.expert_map.data != nullptr) {
            number = ptx::load_integer(slots.expert_map.at(0, number), slots.expert_map.type);
        }
        return number >= 0 && number < experts ? static_cast<int>(number) : -1;
    }

    [[nodiscard]] DEVICE_INLINE u32 result_of(int slot) const {
        return shared_base() + results_ + slot * kSlotResultBytes + threadIdx.x;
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

    DEVICE_INLINE void wait_for_results(int own_slots) const {
        if (const int count = list_.count; count > own_slots) {
            const ptx::Barrier delivered = barrier_at(list_.delivered);
            if (threadIdx.x == 0) {
                delivered.arrive_expecting((count - own_slots) * kSlotResultBytes);
            }
            __syncwarp();
            delivered.wait_for_cluster(0);
        }
    }

    [[nodiscard]] DEVICE_INLINE float2 sum_of_results() const {
        const int count = list_.count;
        float2 sum{};
#pragma unroll 4
        for (int slot = 0; slot < count; ++slot) {
            const u32 pair = ptx::load_shared_32(result_of(slot));
            sum.x += __uint_as_float(pair << 16);
            sum.y += __uint_as_float(pair & 0xffff0000);
        }
        return sum;
    }

    SlotList& list_;
    int results_;
    int split_;
    int row_;
    int column_;
};

}  // namespace gemmsmith::sm90
