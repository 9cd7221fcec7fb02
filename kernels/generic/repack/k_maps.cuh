// Writes the table of groups along K (kernels/common/schedule/k_groups.h), with a warp for each group. Each group has
// its own two tensor maps, so that a map ends where its group does and none changes while in use.
#pragma once

#include "kernels/generic/repack/k_table.cuh"
#include "kernels/ptx/map_editing.cuh"

namespace gemmsmith {

DEVICE_INLINE void write_map(TensorMap& to, const KOperand& operand, const KSpan& span, u32 (&draft)[32]) {
    const u32 map = shared_address(draft);
    draft[lane_index()] = reinterpret_cast<const u32*>(&operand.map)[lane_index()];
    __syncwarp();
    if (lane_index() == 0 && span.length > 0) {
        ptx::set_map_address(map, generic::group_address(operand, span));
        ptx::set_map_size<0>(map, operand.transposed ? operand.rows : span.length);
        ptx::set_map_size<1>(map, operand.transposed ? span.length : operand.rows);
        ptx::set_map_stride(map, generic::group_stride(operand, span));
    }
    __syncwarp();
    ptx::publish_map(to, map);
    __syncwarp();
}

DEVICE_INLINE void write_k_table(const KTableParams& params) {
    __shared__ __align__(128) u32 drafts[KTableParams::kWarps][32];
    const int warp = warp_index();
    generic::write_k_spans(params, [&](KGroup& entry, const KSpan& span) {
        write_map(entry.a, params.a, span, drafts[warp]);
        write_map(entry.b, params.b, span, drafts[warp]);
    });
}

}  // namespace gemmsmith
