#pragma once

#include "kernels/ptx/base.cuh"

namespace gemmsmith::ptx {

// An mbarrier, named by its shared-memory address. A phase ends when all arrivals and all expected bytes are in.
struct Barrier {
    u32 address;

    DEVICE_INLINE void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    // The condition is a predicate and not a branch. After a branch on the lane, ptxas may treat the warp as divergent
    // all the way round a loop, and then keeps the loop's addresses out of uniform registers.
    DEVICE_INLINE void arrive_if(bool arrives) const {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                     :
                     : "r"(address), "r"(static_cast<u32>(arrives))
                     : "memory");
    }

    // One arrival for the whole warp.
    DEVICE_INLINE void arrive_once() const { arrive_if(lane_index() == 0); }

    // For a barrier in any CTA of the cluster, with an address from address_in_cta.
    DEVICE_INLINE void arrive_in_cluster_if(bool arrives) const {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
                     :
                     : "r"(address), "r"(static_cast<u32>(arrives))
                     : "memory");
    }

    DEVICE_INLINE void arrive_expecting(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    // Arrives once this thread's cp.async copies have landed.
    DEVICE_INLINE void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    }

    // Whether the phase of this parity has ended. It never blocks. A fresh barrier passes parity 1.
    [[nodiscard]] DEVICE_INLINE bool test(u32 parity) const {
        u32 ended = 0;
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(address), "r"(parity)
                     : "memory");
        return ended != 0;
    }

    // With a time hint the warp sleeps until the phase ends, and takes no issue slots from those that work.
    DEVICE_INLINE void wait(u32 parity) const {
        asm volatile(
            "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 10000000; @!p bra AGAIN; }"
            :
            : "r"(address), "r"(parity)
            : "memory");
    }

    // Also makes the data that other CTAs sent to this barrier visible.
    DEVICE_INLINE void wait_for_cluster(u32 parity) const {
        asm volatile(
            "{ .reg .pred p;"
            "AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
            :
            : "r"(address), "r"(parity)
            : "memory");
    }
};

// Makes newly initialised mbarriers visible to the cluster.
DEVICE_INLINE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace gemmsmith::ptx
