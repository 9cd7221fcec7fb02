// Cluster split-K: adds up the partial tiles of a cluster's CTAs, in a reduction buffer that may lie over the stages.
#pragma once

#include "kernels/sm90/cluster_sum.cuh"
#include "kernels/sm90/gemm/accumulator.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace gemmsmith::sm90 {

// Waits until the other CTAs' reduction buffers may be written. Every consumer warp calls this after its last stage,
// whether or not it has results to send.
DEVICE_INLINE void open_reduction_buffers(const GemmParams& params) {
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
    open_reduction_buffers(params);
    return sum_across_cluster<config.epi_tiles_per_warp(), reduction_slot_bytes(config)>(
        params.schedule, shared_base() + params.layout.reduction_buffer, barrier_at(control_of(params).delivered[warp]),
        warp, [&](auto epi_tile) {
            return EpiTileSums<config.width_of_epi_tile(epi_tile) / 2>{accumulator.epi_tile(epi_tile)};
        });
}

}  // namespace gemmsmith::sm90
