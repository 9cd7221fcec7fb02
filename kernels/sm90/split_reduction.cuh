// Adds up the partial tiles of a cluster that has split K. The slabs are dealt to the blocks in turn. Each warp pushes
// the slabs that its block does not own into the owner's inbox, where the same warp of that block adds them in rank
// order. So the bits depend neither on timing nor on the owner.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/sums.cuh"

namespace gemmsmith::sm90 {

// Every consumer warp calls this after its last stage, whether or not it has sums to add.
DEVICE_INLINE void open_inboxes(const GemmParams& params) {
    ptx::cluster_wait();  // the other blocks' barriers are ready
    if (params.layout.buffering.inbox_over_tiles) {
        const ptx::Barrier inbox_free = barrier_at(control_of(params).inbox_free);
        const bool signals = lane_index() < params.schedule.split;
        ptx::Barrier{ptx::address_in_block(inbox_free.address, signals ? lane_index() : 0)}.arrive_in_cluster_if(
            signals);
        inbox_free.wait(0);
    }
}

// Returns a mask of this warp's slabs that now hold whole sums.
template <const GemmConfig& config>
DEVICE_INLINE u32 reduce_split(const GemmParams& params, Sums<config>& sums, int warp) {
    constexpr int kSlabs = config.slabs_per_warp();
    constexpr int kSlotBytes = inbox_slot_bytes(config);
    constexpr int kVectorBytes = 32 * 16;  // four floats from each lane
    const int split = params.schedule.split;
    const int rank = ptx::cluster_rank();
    const u32 inbox = shared_base() + params.layout.inbox + 16 * lane_index();
    const ptx::Barrier delivered = barrier_at(control_of(params).delivered[warp]);

    open_inboxes(params);
    u32 owned = 0;
    int expected_bytes = 0;
    u32 slots[kSlabs];
    unrolled<kSlabs>([&](auto slab) {
        constexpr int kVectors = config.width_of_slab(slab) / 8;
        const int number = warp * kSlabs + slab;
        const int round = number * params.schedule.split_reciprocal >> 16;
        const int owner = number - round * split;
        slots[slab] = inbox + round * (split - 1) * kSlotBytes;
        if (owner == rank) {
            owned |= 1U << slab;
            expected_bytes += (split - 1) * kVectors * kVectorBytes;
            return;
        }
        const u32 to = ptx::address_in_block(slots[slab] + (rank < owner ? rank : rank - 1) * kSlotBytes, owner);
        const u32 barrier = ptx::address_in_block(delivered.address, owner);
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
            const float* sum = sums.slab(slab) + 4 * i;
            ptx::send_to_block(to + i * kVectorBytes,
                               {detached(sum[0]), detached(sum[1]), detached(sum[2]), detached(sum[3])}, barrier);
        }
    });
    if (owned == 0) {
        return 0;
    }
    if (lane_index() == 0) {
        delivered.arrive_expecting(expected_bytes);
    }
    __syncwarp();
    delivered.wait_for_cluster(0);

    unrolled<kSlabs>([&](auto slab) {
        constexpr int kValues = config.width_of_slab(slab) / 2;
        if ((owned >> slab & 1) == 0) {
            return;
        }
        const auto add_slots = [&](float* total, int first, int end) {
#pragma unroll 1
            for (int slot = first; slot < end; ++slot) {
#pragma unroll
                for (int i = 0; i < kValues; i += 4) {
                    float values[4];
                    ptx::load_shared<4>(values, slots[slab] + slot * kSlotBytes + i / 4 * kVectorBytes);
#pragma unroll
                    for (int j = 0; j < 4; ++j) {
                        total[i + j] += values[j];
                    }
                }
            }
        };
        float* sum = sums.slab(slab);
        float earlier[kValues] = {};
        add_slots(earlier, 0, rank);
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
            sum[i] += earlier[i];
        }
        add_slots(sum, rank, split - 1);
    });
    return owned;
}

}  // namespace gemmsmith::sm90
