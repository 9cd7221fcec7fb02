// Writes the zeros of a contiguous layout's padding rows. One warp of each block does it, whole rows at a time, while
// the others multiply. No tile covers those rows.
#pragma once

#include "kernels/ptx/convert.cuh"
#include "kernels/ptx/lanes.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace gemmsmith::sm90 {

template <GemmConfig config>
DEVICE_INLINE void clear_row(u8* row, int columns) {
    constexpr int kStep = config.store == Store::kVectors ? 16 : bytes_of(config.d);
    const u8* end = row + i64{columns} * bytes_of(config.d);
#pragma unroll 4
    for (u8* to = row + kStep * lane_index(); to < end; to += 32 * kStep) {
        if constexpr (config.store == Store::kVectors) {
#if X == 1 || X == 3
            ptx::clear_global_128(to, CachePolicy::kNormal);
#else
            ptx::clear_global_128(to, CachePolicy::kEvictFirst);
#endif

        } else {
            ptx::store_element<config.d>(to, 0);
        }
    }
}

template <GemmConfig config>
DEVICE_INLINE void clear_padding(const GemmParams& params, u32 worker = blockIdx.x, u32 workers = gridDim.x) {
    const ScheduleShape& shape = params.schedule;
    if (shape.grouping == Grouping::kMasked) {
        return;
    }
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (u32 first = worker; first < static_cast<u32>(shape.m); first += 32 * workers) {
        const u32 row = first + lane_index() * workers;
        const bool padding =
            row < static_cast<u32>(shape.m) && is_padding<WarpLanes>(shape, params.group_layout, static_cast<int>(row));
#pragma unroll 1
        for (u32 lanes = __ballot_sync(kAllLanes, padding); lanes != 0; lanes &= lanes - 1) {
            const u32 lane = __ffs(static_cast<int>(lanes)) - 1;
            clear_row<config>(params.output.d_row(0, static_cast<int>(first + lane * workers)), shape.n);
        }
    }
}

}  // namespace gemmsmith::sm90
