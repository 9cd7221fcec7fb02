// The reduction of cluster split-K. The CTAs own the epilogue subtiles round-robin. Each warp sends those that its CTA
// does not own through DSMEM to the owner's reduction buffer, and the same warp of the owner adds them up in rank
// order. So the bits depend neither on timing nor on the owner.
#pragma once

#include "kernels/common/schedule/schedule.h"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/memory.cuh"

namespace gemmsmith::sm90 {

// A thread's values of one epilogue subtile.
template <int kValues>
struct EpiTileSums {
    static constexpr int kCount = kValues;

    float* values;
    bool is_needed = true;
};

// sums_of(Index<i>) gives the EpiTileSums of the warp's subtile i. For each subtile that a CTA owns, `buffer` has a
// slot of kSlotBytes for every other CTA. Returns a mask of the subtiles that now hold complete sums.
template <int kEpiTiles, int kSlotBytes>
DEVICE_INLINE u32 sum_across_cluster(const ScheduleShape& shape, u32 buffer, ptx::Barrier delivered, int warp,
                                     const auto& sums_of) {
    constexpr int kVectorBytes = 32 * 16;  // four floats from each lane
    const int split_k = shape.split_k;
    const int rank = ptx::cluster_rank();
    u32 slots[kEpiTiles];
    u32 owned = 0;
    int expected_bytes = 0;
    unrolled<kEpiTiles>([&](auto epi_tile) {
        const auto sums = sums_of(epi_tile);
        constexpr int kVectors = decltype(sums)::kCount / 4;
        const int number = warp * kEpiTiles + epi_tile;
        const int index = number * shape.split_reciprocal >> 16;
        const int owner = number - index * split_k;
        slots[epi_tile] = buffer + 16 * lane_index() + index * (split_k - 1) * kSlotBytes;
        if (!sums.is_needed) {
            return;
        }
        if (owner == rank) {
            owned |= 1U << epi_tile;
            expected_bytes += (split_k - 1) * kVectors * kVectorBytes;
            return;
        }
        const u32 to = ptx::address_in_cta(slots[epi_tile] + (rank < owner ? rank : rank - 1) * kSlotBytes, owner);
        const u32 barrier = ptx::address_in_cta(delivered.address, owner);
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
            const float* sum = sums.values + 4 * i;
            ptx::send_to_cta(to + i * kVectorBytes,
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

    unrolled<kEpiTiles>([&](auto epi_tile) {
        const auto sums = sums_of(epi_tile);
        constexpr int kValues = decltype(sums)::kCount;
        if ((owned >> epi_tile & 1) == 0) {
            return;
        }
        const auto add_senders = [&](float* total, int first, int end) {
#pragma unroll 1
            for (int sender = first; sender < end; ++sender) {
#pragma unroll
                for (int i = 0; i < kValues; i += 4) {
                    float values[4];
                    ptx::load_shared<4>(values, slots[epi_tile] + sender * kSlotBytes + i / 4 * kVectorBytes);
                    unrolled<4>([&](auto j) { total[i + j] += values[j]; });
                }
            }
        };
        float earlier[kValues] = {};
        add_senders(earlier, 0, rank);
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
            sums.values[i] += earlier[i];
        }
        add_senders(sums.values, rank, split_k - 1);
    });
    return owned;
}

}  // namespace gemmsmith::sm90
