// Writes the span of each group along K into its KGroup (kernels/common/schedule/k_groups.h), a warp for each group.
#pragma once

#include "kernels/ptx/control.cuh"
#include "kernels/ptx/lanes.cuh"

namespace gemmsmith::generic {

DEVICE_INLINE const u8* group_address(const KOperand& operand, const KSpan& span) {
    return operand.data + span.first * operand.stride_of_first + span.first_block * operand.stride_of_block;
}

DEVICE_INLINE i64 group_stride(const KOperand& operand, const KSpan& span) {
    return operand.packed ? span.pitch : operand.outer_stride;
}

DEVICE_INLINE bool is_aligned(const KOperand& operand, const KSpan& span) {
    return (reinterpret_cast<u64>(group_address(operand, span)) | group_stride(operand, span)) % 16 == 0;
}

// The warp calls complete(entry, span) for each of its groups.
template <typename Complete>
DEVICE_INLINE void write_k_spans(const KTableParams& params, const Complete& complete) {
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    const int warps = KTableParams::kWarps * static_cast<int>(gridDim.x);
    for (int group = KTableParams::kWarps * static_cast<int>(blockIdx.x) + warp_index(); group < params.layout.groups;
         group += warps) {
        KSpan span = k_span_of<WarpLanes>(params.layout, group);
        // Only a layout that contradicts the caller's host copy can be misaligned. It must not fault.
        if (!is_aligned(params.a, span) || !is_aligned(params.b, span)) {
            span.length = 0;
        }
        KGroup& entry = params.table[group];
        complete(entry, span);
        if (lane_index() == 0) {
            entry.span = span;
        }
    }
}

DEVICE_INLINE void write_k_table(const KTableParams& params) {
    write_k_spans(params, [](KGroup& /*entry*/, const KSpan& /*span*/) {});
}

}  // namespace gemmsmith::generic
