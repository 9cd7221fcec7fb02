// Writes the zeros of a contiguous layout's padding rows, whole rows at a time. No tile covers those rows.
#pragma once

#include "kernels/ptx/convert.cuh"
#include "kernels/ptx/lanes.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config>
DEVICE_INLINE void clear_row(u8* row, int columns) {
    constexpr int kStep = config.store == Store::kVectors ? 16 : config.d_bytes();
    const u8* end = row + i64{columns} * config.d_bytes();
#pragma unroll 4
    for (u8* to = row + kStep * lane_index(); to < end; to += 32 * kStep) {
        if constexpr (config.store == Store::kVectors) {
            ptx::clear_global_128(to, CachePolicy::kEvictFirst);
        } else {
            ptx::store_element<config.epilogue.d>(to, 0);
        }
    }
}

// `warps` warps of each CTA share the rows. With a short K the plan has the consumers do it last, since zeros that
// compete with the results for memory bandwidth cost 8%.
template <const GemmConfig& config>
DEVICE_INLINE void clear_padding(const GemmParams& params, int warp, int warps) {
    const ScheduleShape& shape = params.schedule;
    if (shape.grouping == Grouping::kMasked) {
        return;
    }
    const u32 all_warps = gridDim.x * warps;
    ptx::pdl_wait();
#pragma unroll 1
    for (u32 first = blockIdx.x * warps + warp; first < static_cast<u32>(shape.m); first += 32 * all_warps) {
        const u32 row = first + lane_index() * all_warps;
        const bool padding =
            row < static_cast<u32>(shape.m) && is_padding<WarpLanes>(shape, params.group_layout, static_cast<int>(row));
#pragma unroll 1
        for (u32 lanes = __ballot_sync(kAllLanes, padding); lanes != 0; lanes &= lanes - 1) {
            const u32 lane = __ffs(static_cast<int>(lanes)) - 1;
            clear_row<config>(params.output.d_row(0, static_cast<int>(first + lane * all_warps)), shape.n);
        }
    }
}

}  // namespace gemmsmith::sm90
