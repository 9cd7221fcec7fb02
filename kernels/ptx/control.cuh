// Lane election, named barriers, register reallocation, clusters and programmatic dependent launch (PDL).
#pragma once

#include "kernels/ptx/base.cuh"

namespace gemmsmith::ptx {

// True in one lane of a converged warp, always the same one.
DEVICE_INLINE bool elect_one() {
    u32 elected = 0;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
    return elected != 0;
}

// Waits for kThreads at a named barrier.
template <int kThreads>
DEVICE_INLINE void sync_at_barrier(int barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// The same, and tells whether the condition holds in any of them.
template <int kThreads>
DEVICE_INLINE bool any_at_barrier(int barrier, bool condition) {
    u32 any = 0;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.b32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"(static_cast<u32>(condition)), "r"(barrier), "n"(kThreads)
                 : "memory");
    return any != 0;
}

template <int kRegisters>
DEVICE_INLINE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE_INLINE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Returns once every earlier kernel has finished and its writes are visible. Before SM90 that holds from the start.
DEVICE_INLINE void pdl_wait() {
    if constexpr (kInstructionSet >= 90) {
        asm volatile("griddepcontrol.wait;" ::: "memory");
    }
}

// Lets the next kernel's CTAs start early.
DEVICE_INLINE void launch_dependents() {
    if constexpr (kInstructionSet >= 90) {
        asm volatile("griddepcontrol.launch_dependents;");
    }
}

// The PDL wait and then the trigger, which is the order that is safe after any earlier kernel.
DEVICE_INLINE void pdl_wait_then_trigger(bool pdl_trigger) {
    pdl_wait();
    if (pdl_trigger) {
        launch_dependents();
    }
}

DEVICE_INLINE int cluster_rank() {
    int rank = 0;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

DEVICE_INLINE int cluster_index() {
    int index = 0;
    asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
}

// The same shared-memory location in another CTA of the cluster.
DEVICE_INLINE u32 address_in_cta(u32 address, int rank) {
    u32 mapped = 0;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
    return mapped;
}

// Relaxed, because the releasing form costs a GPU-wide memory barrier.
DEVICE_INLINE void cluster_arrive() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

DEVICE_INLINE void cluster_wait() {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Returns once every thread of the cluster has come here, and what each wrote before is visible.
DEVICE_INLINE void publish_to_cluster() {
    asm volatile("barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;" ::: "memory");
}

DEVICE_INLINE u64 nanoseconds() {
    u64 time = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

DEVICE_INLINE void trap() {
    asm volatile("trap;");
}

}  // namespace gemmsmith::ptx
