// Turns a hang into an error under GEMMSMITH_WATCHDOG, for the first runs of a changed kernel.
#pragma once

#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/control.cuh"

namespace gemmsmith {

struct Watchdog {
    ptx::Barrier finished;  // counts the warps that are watched
    int milliseconds;       // 0 for none

    // Each of those warps calls this last.
    DEVICE_INLINE void report_finished() const { finished.arrive_if(milliseconds != 0 && lane_index() == 0); }

    // Only a producer may trap: a trap in a consumer makes ptxas ignore the registers that setmaxnreg gives it.
    DEVICE_INLINE void watch() const {
        if (milliseconds == 0) {
            return;
        }
        ptx::pdl_wait();
        const u64 deadline = ptx::nanoseconds() + milliseconds * u64{1000000};
        while (!finished.test(0)) {
            __nanosleep(200);
            if (ptx::nanoseconds() > deadline) {
                ptx::trap();
            }
        }
    }
};

}  // namespace gemmsmith
