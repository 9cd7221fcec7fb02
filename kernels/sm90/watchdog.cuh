// Turns a hang into an error under GEMMSMITH_WATCHDOG, for the first runs of a changed kernel.
#pragma once

#include "kernels/sm90/pipeline.cuh"

namespace gemmsmith::sm90 {

// Each consumer warp and the tile loader call this last.
DEVICE_INLINE void report_finished(const GemmParams& params) {
    barrier_at(control_of(params).finished).arrive_if(params.watchdog_ms != 0 && lane_index() == 0);
}

// Only a producer warp may trap: a trap in a consumer makes ptxas ignore the registers that setmaxnreg gives it.
DEVICE_INLINE void watch(const GemmParams& params) {
    ptx::wait_for_previous_kernel();
    const u64 deadline = ptx::nanoseconds() + params.watchdog_ms * u64{1000000};
    while (!barrier_at(control_of(params).finished).test(0)) {
        __nanosleep(200);
        if (ptx::nanoseconds() > deadline) {
            ptx::trap();
        }
    }
}

}  // namespace gemmsmith::sm90
