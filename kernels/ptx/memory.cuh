// Loads and stores. Global loads are volatile, since the compiler may hoist others above the PDL wait.
#pragma once

#include "kernels/common/tensor_map.h"
#include "kernels/ptx/base.cuh"

namespace gemmsmith::ptx {

DEVICE_INLINE u32 load_global_8(const void* from) {
    u32 value = 0;
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(value) : "l"(from));
    return value;
}

DEVICE_INLINE u16 load_global_16(const void* from) {
    u16 value = 0;
    asm volatile("ld.global.b16 %0, [%1];" : "=h"(value) : "l"(from));
    return value;
}

DEVICE_INLINE u32 load_global_32(const void* from) {
    u32 value = 0;
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(value) : "l"(from));
    return value;
}

// For a word that the previous kernel may still be writing. A weak load would race with it, and could leave a stale
// line in L1 for a later one.
DEVICE_INLINE u32 load_relaxed_32(const void* from) {
    u32 value = 0;
    asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(from));
    return value;
}

DEVICE_INLINE uint2 load_global_64(const void* from) {
    uint2 value;
    asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "l"(from));
    return value;
}

DEVICE_INLINE uint4 load_global_128(const void* from) {
    uint4 value;
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(from));
    return value;
}

// L2 is coherent, so this is safe while another kernel still writes the line.
DEVICE_INLINE void prefetch_line(const void* from) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(from) : "memory");
}

// L1 is not coherent, so this is only for a line that no running kernel writes.
DEVICE_INLINE void prefetch_line_to_l1(const void* from) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(from) : "memory");
}

// Later loads of this thread miss whatever stale lines the SM's L1 holds. Only from SM90 on. The fence of older NVRTCs
// also releases, which takes microseconds while memory is busy.
DEVICE_INLINE void fence_acquire() {
#if 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.acquire.gpu;" ::: "memory");
#else
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
}

// Loads an int, or a struct of four.
template <typename T>
DEVICE_INLINE T load_global(const T& from) {
    if constexpr (sizeof(T) == 4) {
        return static_cast<T>(load_global_32(&from));
    } else {
        static_assert(sizeof(T) == 16 && alignof(T) == 16);
        const uint4 words = load_global_128(&from);
        return {static_cast<int>(words.x), static_cast<int>(words.y), static_cast<int>(words.z),
                static_cast<int>(words.w)};
    }
}

DEVICE_INLINE void store_global_64(void* to, uint2 value) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(value.x), "r"(value.y) : "memory");
}

DEVICE_INLINE void store_global_128(void* to, uint4 value) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
                 : "memory");
}

DEVICE_INLINE void store_global_16(void* to, u16 value) {
    asm volatile("st.global.b16 [%0], %1;" ::"l"(to), "h"(value) : "memory");
}

DEVICE_INLINE void clear_global_128(void* to, CachePolicy policy) {
    asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %1, %1, %1}, %2;" ::"l"(to), "r"(0),
                 "l"(static_cast<u64>(policy))
                 : "memory");
}

// Reads 1, 2 or 4 neighbouring floats.
template <int kCount>
DEVICE_INLINE void load_shared(float* values, u32 from) {
    if constexpr (kCount == 4) {
        asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
                     : "r"(from)
                     : "memory");
    } else if constexpr (kCount == 2) {
        asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(values[0]), "=f"(values[1]) : "r"(from) : "memory");
    } else {
        asm volatile("ld.shared.f32 %0, [%1];" : "=f"(values[0]) : "r"(from) : "memory");
    }
}

DEVICE_INLINE u32 load_shared_8(u32 from) {
    u32 value = 0;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
    return value;
}

DEVICE_INLINE u32 load_shared_16(u32 from) {
    u32 value = 0;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
    return value;
}

DEVICE_INLINE u32 load_shared_32(u32 from) {
    u32 value = 0;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
    return value;
}

DEVICE_INLINE uint4 load_shared_128(u32 from) {
    uint4 value;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(from)
                 : "memory");
    return value;
}

DEVICE_INLINE void store_shared(u32 to, float value) {
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(value) : "memory");
}

DEVICE_INLINE void store_shared(u32 to, float first, float second) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(first), "f"(second) : "memory");
}

DEVICE_INLINE void store_shared_16(u32 to, u16 value) {
    asm volatile("st.shared.b16 [%0], %1;" ::"r"(to), "h"(value) : "memory");
}

DEVICE_INLINE void store_shared_words(u32 to, const u32 (&words)[4]) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

// Reads another CTA's shared memory (DSMEM). `from` is a result of address_in_cta.
DEVICE_INLINE float load_from_cta(u32 from) {
    float value = 0;
    asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(value) : "r"(from) : "memory");
    return value;
}

// Sends four floats to another CTA's shared memory (DSMEM), and counts their bytes on an mbarrier of that CTA.
DEVICE_INLINE void send_to_cta(u32 to, const float (&values)[4], u32 barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                 :
                 : "r"(to), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
                 : "memory");
}

// The same for one word.
DEVICE_INLINE void send_to_cta(u32 to, u32 word, u32 barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 :
                 : "r"(to), "r"(word), "r"(barrier)
                 : "memory");
}

// stmatrix stores 8 x 8 matrices of 16-bit elements. Lanes 8i to 8i + 7 give the row addresses of matrix i.
DEVICE_INLINE void store_matrices(u32 row, const u32 (&matrices)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row), "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
                 : "memory");
}

DEVICE_INLINE void store_matrices(u32 row, const u32 (&matrices)[2]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};"
                 :
                 : "r"(row), "r"(matrices[0]), "r"(matrices[1])
                 : "memory");
}

DEVICE_INLINE void store_matrices_transposed(u32 row, const u32 (&matrices)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row), "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
                 : "memory");
}

DEVICE_INLINE void store_matrices_transposed(u32 row, const u32 (&matrices)[2]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 :
                 : "r"(row), "r"(matrices[0]), "r"(matrices[1])
                 : "memory");
}

}  // namespace gemmsmith::ptx
