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

    // Only a producer may call these: a trap in a consumer makes ptxas ignore the registers that setmaxnreg gives it.
    DEVICE_INLINE void watch() const {
        if (milliseconds != 0) {
            wait_or_trap(finished, 0);
        }
    }

    // For a watching warp that has other work first.
    DEVICE_INLINE void wait(ptx::Barrier barrier, u32 parity) const {
        if (milliseconds == 0) {
            barrier.wait(parity);
        } else {
            wait_or_trap(barrier, parity);
        }
    }

    DEVICE_INLINE void wait_or_trap(ptx::Barrier barrier, u32 parity) const {
        ptx::pdl_wait();
        const u64 deadline = ptx::nanoseconds() + milliseconds * u64{1000000};
        while (!barrier.test(parity)) {
            __nanosleep(200);
            if (ptx::nanoseconds() > deadline) {
                ptx::trap();
            }
        }
    }
};

}  // namespace gemmsmith
