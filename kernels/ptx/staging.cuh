// Asynchronous copies from global to shared memory (cp.async).
#pragma once

#include "kernels/ptx/base.cuh"

namespace gemmsmith::ptx {

// Copies 16 bytes, which pass neither through registers nor through L1. L2 fetches their neighbours along with them.
DEVICE_INLINE void copy_vector_async(u32 to, const void* from) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// With a predicate and not a branch, for use inside a mainloop.
DEVICE_INLINE void copy_vector_async_if(bool copies, u32 to, const void* from) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
                 :
                 : "r"(to), "l"(from), "r"(static_cast<u32>(copies))
                 : "memory");
}

// Reads only the first `bytes`, and writes zeros for the rest. It takes seven more instructions.
DEVICE_INLINE void copy_part_of_vector_async(u32 to, const void* from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

DEVICE_INLINE void copy_word_async(u32 to, const void* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

DEVICE_INLINE void copy_word_async_if(bool copies, u32 to, const void* from) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }"
                 :
                 : "r"(to), "l"(from), "r"(static_cast<u32>(copies))
                 : "memory");
}

// Reads only the word's first `bytes`, and writes zeros for the rest.
DEVICE_INLINE void copy_bytes_async(u32 to, const void* from, int bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Writes zeros, and reads nothing, unless `exists`.
DEVICE_INLINE void copy_word_or_zeros_async(u32 to, const void* from, bool exists) {
    copy_bytes_async(to, from, exists ? 4 : 0);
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

// The same for a run-time count of at most kMost.
template <int kMost>
DEVICE_INLINE void wait_for_copy_groups(int pending) {
    wait_for_copy_groups<kMost>();
    if constexpr (kMost > 0) {
        if (pending < kMost) {
            wait_for_copy_groups<kMost - 1>(pending);
        }
    }
}

// Waits for all of this thread's copies, in a group or not.
DEVICE_INLINE void wait_for_all_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace gemmsmith::ptx
