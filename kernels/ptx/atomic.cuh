// Accesses to words of global memory that several CTAs of a grid share.
#pragma once

#include "kernels/ptx/base.cuh"

namespace gemmsmith::ptx {

// These four return the old value.
DEVICE_INLINE u64 atomic_exchange(u64& word, u64 value) {
    asm volatile("atom.relaxed.gpu.global.exch.b64 %0, [%1], %0;" : "+l"(value) : "l"(&word) : "memory");
    return value;
}

DEVICE_INLINE u64 atomic_add(u64& word, u64 value) {
    asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %0;" : "+l"(value) : "l"(&word) : "memory");
    return value;
}

// These two also order this thread's earlier accesses before the later ones of every thread that comes after it.
DEVICE_INLINE u64 atomic_exchange_in_order(u64& word, u64 value) {
    asm volatile("atom.acq_rel.gpu.global.exch.b64 %0, [%1], %0;" : "+l"(value) : "l"(&word) : "memory");
    return value;
}

DEVICE_INLINE u64 atomic_add_in_order(u64& word, u64 value) {
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %0;" : "+l"(value) : "l"(&word) : "memory");
    return value;
}

DEVICE_INLINE u64 load_acquire(const u64& word) {
    u64 value = 0;
    asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
    return value;
}

DEVICE_INLINE void store_relaxed(u64& word, u64 value) {
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
}

DEVICE_INLINE void store_release(u64& word, u64 value) {
    asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
}

}  // namespace gemmsmith::ptx
