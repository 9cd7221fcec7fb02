// Writes the zeros of a contiguous layout's padding rows.
#pragma once

#include "kernels/common/epilogue.h"
#include "kernels/generic/padding.cuh"
#include "kernels/ptx/convert.cuh"

namespace gemmsmith::sm90 {

// `warps` warps of each CTA share the rows.
template <const auto& config>
DEVICE_INLINE void clear_padding(const auto& params, int warp, int warps) {
    constexpr int kBytes = bytes_of(config.epilogue.d);
    constexpr int kStep = config.store == Store::kElements ? kBytes : 16;
    visit_padding_rows(params.schedule, params.group_layout, warp, warps, [&](int row) {
        u8* start = params.output.d_row(0, row);
        const u8* end = start + i64{params.schedule.n} * kBytes;
#pragma unroll 4
        for (u8* to = start + kStep * lane_index(); to < end; to += 32 * kStep) {
            if constexpr (kStep == 16) {
                ptx::clear_global_128(to, CachePolicy::kEvictFirst);
            } else {
                ptx::store_element<config.epilogue.d>(to, 0);
            }
        }
    });
}

}  // namespace gemmsmith::sm90
