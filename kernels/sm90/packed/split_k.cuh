// Cluster split-K. The CTAs own the epilogue subtiles round-robin. Each warp sends those that its CTA does not own
// through DSMEM to the same warp of the owner, which adds them up in rank order. So no bit depends on timing.
#pragma once

#include "kernels/sm90/packed/main_loop.cuh"

namespace gemmsmith::sm90::packed {

// Returns a mask of this warp's epilogue subtiles that now hold complete sums.
template <const Config& config>
DEVICE_INLINE u32 reduce_split_k(const GemmParams& params, Accumulator<config>& accumulator, int rows, int warp) {
    constexpr int kEpiTiles = config.tiling.epi_tiles();
    const int split_k = params.schedule.split_k;
    const int rank = ptx::cluster_rank();
    const ptx::Barrier delivered = barrier_at(control_of(params).delivered[warp]);
    const auto index_of = [&](int epi_tile) {
        return (warp * kEpiTiles + epi_tile) * params.schedule.split_reciprocal >> 16;
    };
    const auto slot_of = [&](int epi_tile, int sender) {
        return shared_base() + params.layout.reduction_buffer + 16 * lane_index() +
               (index_of(epi_tile) * (split_k - 1) + sender) * kEpiTileBytes;
    };

    ptx::cluster_wait();  // the other CTAs' barriers are initialised
    u32 owned = 0;
    unrolled<kEpiTiles>([&](auto epi_tile) {
        const int owner = warp * kEpiTiles + epi_tile - index_of(epi_tile) * split_k;
        if (epi_tile * config.tiling.epi_tile_rows() >= rows) {
            return;
        }
        if (owner == rank) {
            owned |= 1U << epi_tile;
            return;
        }
        const u32 to = ptx::address_in_cta(slot_of(epi_tile, rank < owner ? rank : rank - 1), owner);
        const u32 barrier = ptx::address_in_cta(delivered.address, owner);
        const float* sums = accumulator.values + epi_tile * kEpiTileValues;
        ptx::send_to_cta(to, {sums[0], sums[1], sums[2], sums[3]}, barrier);
        ptx::send_to_cta(to + kEpiTileBytes / 2, {sums[4], sums[5], sums[6], sums[7]}, barrier);
    });
    if (owned == 0) {
        return 0;
    }
    if (lane_index() == 0) {
        delivered.arrive_expecting(__popc(owned) * (split_k - 1) * kEpiTileBytes);
    }
    __syncwarp();
    delivered.wait_for_cluster(0);

    unrolled<kEpiTiles>([&](auto epi_tile) {
        if ((owned >> epi_tile & 1) == 0) {
            return;
        }
        const auto add_senders = [&](float* total, int first, int end) {
#pragma unroll 1
            for (int sender = first; sender < end; ++sender) {
                float values[kEpiTileValues];
                ptx::load_shared<4>(values, slot_of(epi_tile, sender));
                ptx::load_shared<4>(values + 4, slot_of(epi_tile, sender) + kEpiTileBytes / 2);
#pragma unroll
                for (int i = 0; i < kEpiTileValues; ++i) {
                    total[i] += values[i];
                }
            }
        };
        float* sums = accumulator.values + epi_tile * kEpiTileValues;
        float earlier[kEpiTileValues] = {};
        add_senders(earlier, 0, rank);
#pragma unroll
        for (int i = 0; i < kEpiTileValues; ++i) {
            sums[i] += earlier[i];
        }
        add_senders(sums, rank, split_k - 1);
    });
    return owned;
}

}  // namespace gemmsmith::sm90::packed
