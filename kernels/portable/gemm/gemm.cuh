// The GEMM for every GPU since SM80, and for MX formats on Hopper. It needs only cp.async, ldmatrix and mma.sync.
//
// A CTA is persistent, and all its warps copy, multiply and store. With few tiles its warps split K among themselves,
// so no CTA ever waits for another, and there is no workspace for a reduction.
#pragma once

#include "kernels/portable/gemm/epilogue.cuh"

namespace gemmsmith::portable {

template <const PortableConfig& config>
DEVICE_INLINE void gemm(const PortableGemmParams& params) {
    extern __shared__ __align__(128) u8 shared[];
    auto& control = *reinterpret_cast<Control*>(shared);
    const u32 ring = shared_address(shared) + PortableConfig::kControlBytes;
    Pipeline<config> pipeline(params, ring);

    // The first iteration has no tile, and only finds one.
#pragma unroll 1
    for (u32 index = 0; index == 0 || control.work[index % 2].tile.exists(); ++index) {
        const Work& work = control.work[index % 2];
        Work& next = control.work[(index + 1) % 2];
        if (index > 0) {
            pipeline.fill(params.stages - 1 - params.early_stages);
        }
        // The search for the next tile hides behind this one's first copies, or where those have landed during an
        // epilogue, behind the other warps' first MMAs.
        const bool has_landed = config.tiling.m >= 64 && index > 1 && params.early_stages > 0;
        u32 stage = has_landed ? pipeline.acquire() : 0;
        if (threadIdx.x < 32) {
            schedule_work<config>(params, control, index == 0, next);
        }
        typename WarpPart<config>::Accumulator accumulator = {};
        if (index > 0) {
            stage = has_landed ? stage : pipeline.acquire();
            multiply<config>(accumulator, pipeline, stage, pipeline.stages_of(work), params.b.packed_scales);
        }
        __syncthreads();
        const bool has_next = next.tile.exists();
        if (has_next || !config.scaled()) {  // the large unscaled tiles spill if this is conditional
            pipeline.move_to(next);
        }
        if (index == 0) {
            ptx::pdl_wait_then_trigger(params.pdl_trigger);
        }
        pipeline.fill(has_next ? params.early_stages : 0);
        if (index > 0) {
            store_tile<config>(params, accumulator, work.tile, ring + params.early_stages * config.stage_bytes());
            __syncthreads();
        }
    }
    clear_padding(params);
}

}  // namespace gemmsmith::portable
