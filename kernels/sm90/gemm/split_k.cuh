// Cluster split-K: adds up the partial tiles of a cluster's CTAs. They own the epilogue subtiles round-robin. Each warp
// sends the subtiles that its CTA does not own through DSMEM to the owner's reduction buffer, and the same warp of the
// owner adds them up in rank order. So the bits depend neither on timing nor on the owner.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/sm90/gemm/accumulator.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace gemmsmith::sm90 {

// Waits until the other CTAs' reduction buffers may be written. Every consumer warp calls this after its last stage,
// whether or not it has results to send.
DEVICE_INLINE void open_reduction_buffers(const GemmParams& params) {
    ptx::cluster_wait();  // the other CTAs' barriers are initialised
    if (params.layout.buffering.reduction_aliases_tiles) {
        const ptx::Barrier reduction_buffer_free = barrier_at(control_of(params).reduction_buffer_free);
        const bool signals = lane_index() < params.schedule.split_k;
        ptx::Barrier{ptx::address_in_cta(reduction_buffer_free.address, signals ? lane_index() : 0)}
            .arrive_in_cluster_if(signals);
        reduction_buffer_free.wait(0);
    }
}

// Returns a mask of this warp's epilogue subtiles that now hold complete sums.
template <const GemmConfig& config>
DEVICE_INLINE u32 reduce_split_k(const GemmParams& params, Accumulator<config>& accumulator, int warp) {
    constexpr int kEpiTiles = config.epi_tiles_per_warp();
    constexpr int kSlotBytes = reduction_slot_bytes(config);
    constexpr int kVectorBytes = 32 * 16;  // four floats from each lane
    const int split_k = params.schedule.split_k;
    const int rank = ptx::cluster_rank();
    const u32 reduction_buffer = shared_base() + params.layout.reduction_buffer + 16 * lane_index();
    const ptx::Barrier delivered = barrier_at(control_of(params).delivered[warp]);

    open_reduction_buffers(params);
    u32 owned = 0;
    int expected_bytes = 0;
    u32 slots[kEpiTiles];
    unrolled<kEpiTiles>([&](auto epi_tile) {
        constexpr int kVectors = config.width_of_epi_tile(epi_tile) / 8;
        const int number = warp * kEpiTiles + epi_tile;
        const int index = number * params.schedule.split_reciprocal >> 16;
        const int owner = number - index * split_k;
        slots[epi_tile] = reduction_buffer + index * (split_k - 1) * kSlotBytes;
        if (owner == rank) {
            owned |= 1U << epi_tile;
            expected_bytes += (split_k - 1) * kVectors * kVectorBytes;
            return;
        }
        const u32 to = ptx::address_in_cta(slots[epi_tile] + (rank < owner ? rank : rank - 1) * kSlotBytes, owner);
        const u32 barrier = ptx::address_in_cta(delivered.address, owner);
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
            const float* sum = accumulator.epi_tile(epi_tile) + 4 * i;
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
        constexpr int kValues = config.width_of_epi_tile(epi_tile) / 2;
        if ((owned >> epi_tile & 1) == 0) {
            return;
        }
        const auto add_slots = [&](float* total, int first, int end) {
#pragma unroll 1
            for (int slot = first; slot < end; ++slot) {
#pragma unroll
                for (int i = 0; i < kValues; i += 4) {
                    float values[4];
                    ptx::load_shared<4>(values, slots[epi_tile] + slot * kSlotBytes + i / 4 * kVectorBytes);
#pragma unroll
                    for (int j = 0; j < 4; ++j) {
                        total[i + j] += values[j];
                    }
                }
            }
        };
        float* sum = accumulator.epi_tile(epi_tile);
        float earlier[kValues] = {};
        add_slots(earlier, 0, rank);
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
            sum[i] += earlier[i];
        }
        add_slots(sum, rank, split_k - 1);
    });
    return owned;
}

}  // namespace gemmsmith::sm90
