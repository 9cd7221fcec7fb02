// Zeroes the rows that belong to no group, one row per CTA. There are usually none.
#pragma once

#include "kernels/generic/quantize/params.h"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/memory.cuh"

namespace gemmsmith::generic {

DEVICE_INLINE void clear_tail(const StepParams<TailClearing>& params) {
    const TailClearing& step = params.step;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    const i64 first = clamp_to(ptx::load_global(*step.end), step.rows);
    for (i64 row = first + blockIdx.x; row < step.rows; row += gridDim.x) {
        u8* to = step.target.at(0, static_cast<int>(row), 0);
        const i64 vectors = reinterpret_cast<u64>(to) % 16 == 0 ? step.row_bytes / 16 : 0;
        for (i64 i = threadIdx.x; i < vectors; i += TailClearing::kThreads) {
            ptx::store_global_128(to + 16 * i, {});
        }
        for (i64 i = 8 * vectors + threadIdx.x; i < step.row_bytes / 2; i += TailClearing::kThreads) {
            reinterpret_cast<u16*>(to)[i] = 0;
        }
    }
}

}  // namespace gemmsmith::generic
