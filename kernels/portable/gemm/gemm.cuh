// The GEMM for every GPU since SM80, and for MX formats on Hopper. It needs only cp.async, ldmatrix and mma.sync.
//
// A CTA is persistent, and all its warps copy, multiply and store. With few rows its warps split K among themselves, so
// no CTA ever waits for another, and there is no workspace for a reduction.
#pragma once

#include "kernels/portable/gemm/epilogue.cuh"

namespace gemmsmith::portable {

template <const PortableConfig& config>
DEVICE_INLINE void gemm(const PortableGemmParams& params) {
    extern __shared__ __align__(128) u8 shared[];
    auto& control = *reinterpret_cast<Control*>(shared);
    const u32 ring = shared_address(shared) + PortableConfig::kControlBytes;

    // The first iteration has no tile, and only finds one. Later searches hide behind a tile's first copies.
#pragma unroll 1
    for (u32 index = 0; index == 0 || control.work[index % 2].tile.exists(); ++index) {
        const Work& work = control.work[index % 2];
        Pipeline<config> pipeline(params, index == 0 ? Work{} : work, ring);
        if (index > 0) {
            pipeline.start();
        }
        if (threadIdx.x < 32) {
            schedule_work<config>(params, control, index == 0, control.work[(index + 1) % 2]);
        }
        if (index == 0) {
            ptx::pdl_wait_then_trigger(params.pdl_trigger);
        } else {
            typename WarpPart<config>::Accumulator accumulator = {};
            if constexpr (config.scaled()) {
                multiply_scaled<config>(accumulator, pipeline, params.b.packed_scales);
            } else {
                multiply_plain<config>(accumulator, pipeline);
            }
            store_tile<config>(params, accumulator, work.tile, ring);
        }
        __syncthreads();
    }
    if (params.schedule.grouping == Grouping::kRowIndices || params.schedule.grouping == Grouping::kRowEnds) {
        clear_padding(params);
    }
}

}  // namespace gemmsmith::portable
