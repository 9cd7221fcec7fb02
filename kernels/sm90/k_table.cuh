// Writes the table of kernels/common/k_groups.h, with a warp for each group.
#pragma once

#include "kernels/ptx/control.cuh"
#include "kernels/ptx/lanes.cuh"
#include "kernels/ptx/map_editing.cuh"

namespace gemmsmith::sm90 {

DEVICE_INLINE const u8* group_address(const KOperand& operand, const KSpan& span) {
    return operand.data + span.first * operand.stride_of_first + span.first_block * operand.stride_of_block;
}

DEVICE_INLINE i64 group_stride(const KOperand& operand, const KSpan& span) {
    return operand.packed ? span.pitch : operand.outer_stride;
}

DEVICE_INLINE bool is_aligned(const KOperand& operand, const KSpan& span) {
    return (reinterpret_cast<u64>(group_address(operand, span)) | group_stride(operand, span)) % 16 == 0;
}

DEVICE_INLINE void write_map(TensorMap& to, const KOperand& operand, const KSpan& span, u32 (&draft)[32]) {
    const u32 map = shared_address(draft);
    draft[lane_index()] = reinterpret_cast<const u32*>(&operand.map)[lane_index()];
    __syncwarp();
    if (lane_index() == 0 && span.length > 0) {
        ptx::set_map_address(map, group_address(operand, span));
        ptx::set_map_size<0>(map, operand.transposed ? operand.rows : span.length);
        ptx::set_map_size<1>(map, operand.transposed ? span.length : operand.rows);
        ptx::set_map_stride(map, group_stride(operand, span));
    }
    __syncwarp();
    ptx::publish_map(to, map);
    __syncwarp();
}

DEVICE_INLINE void write_k_table(const KTableParams& params) {
    __shared__ __align__(128) u32 drafts[KTableParams::kWarps][32];
    const int warp = warp_index();
    ptx::follow_previous_kernel(params.invites_next);
    const int warps = KTableParams::kWarps * static_cast<int>(gridDim.x);
    for (int group = KTableParams::kWarps * static_cast<int>(blockIdx.x) + warp; group < params.layout.groups;
         group += warps) {
        KSpan span = k_span_of<WarpLanes>(params.layout, group);
        // Only a layout that contradicts the caller's host copy can be misaligned. It must not fault.
        if (!is_aligned(params.a, span) || !is_aligned(params.b, span)) {
            span.length = 0;
        }
        KGroup& entry = params.table[group];
        write_map(entry.a, params.a, span, drafts[warp]);
        write_map(entry.b, params.b, span, drafts[warp]);
        if (lane_index() == 0) {
            entry.span = span;
        }
    }
}

}  // namespace gemmsmith::sm90
