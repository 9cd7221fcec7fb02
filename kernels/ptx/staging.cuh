// Moving vectors through shared memory without the copy engine, and reading them from another block of the cluster.
#pragma once

#include "kernels/ptx/base.cuh"

namespace gemmsmith::ptx {

// 16 bytes that pass neither through registers nor through L1. L2 fetches their neighbours along with them.
DEVICE_INLINE void copy_vector_async(u32 to, const void* from) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Makes a group of this thread's copies since the last one. It may be empty.
DEVICE_INLINE void close_copy_group() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's latest groups.
template <int kPending>
DEVICE_INLINE void wait_for_copy_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

DEVICE_INLINE void store_shared_words(u32 to, const u32 (&words)[4]) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

// Returns once every thread of the cluster has come here, and what each wrote before is visible.
DEVICE_INLINE void publish_to_cluster() {
    asm volatile("barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;" ::: "memory");
}

// `from` is a result of address_in_block.
DEVICE_INLINE float load_from_block(u32 from) {
    float value = 0;
    asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(value) : "r"(from) : "memory");
    return value;
}

}  // namespace gemmsmith::ptx
