// Finds the padding rows of a contiguous layout. No tile covers those, so a GEMM's warps write their zeros apart.
#pragma once

#include "kernels/ptx/control.cuh"
#include "kernels/ptx/lanes.cuh"

namespace gemmsmith {

// `warps` warps of each CTA share the rows. The whole warp calls visit(row) for each of its own.
DEVICE_INLINE void visit_padding_rows(const ScheduleShape& shape, const int* layout, int warp, int warps,
                                      const auto& visit) {
    if (shape.grouping != Grouping::kRowIndices && (shape.grouping != Grouping::kRowEnds || shape.alignment == 1)) {
        return;
    }
    const u32 all_warps = gridDim.x * warps;
    ptx::pdl_wait();
#pragma unroll 1
    for (u32 first = blockIdx.x * warps + warp; first < static_cast<u32>(shape.m); first += 32 * all_warps) {
        const u32 row = first + lane_index() * all_warps;
        const bool padding =
            row < static_cast<u32>(shape.m) && is_padding<WarpLanes>(shape, layout, static_cast<int>(row));
#pragma unroll 1
        for (u32 lanes = __ballot_sync(kAllLanes, padding); lanes != 0; lanes &= lanes - 1) {
            visit(static_cast<int>(first + WarpLanes::lowest_bit(lanes) * all_warps));
        }
    }
}

}  // namespace gemmsmith
