// Blackwell's tensor memory (TMEM), and the asynchronous MMAs that accumulate in it.
//
// TMEM has 128 lanes of 512 columns of 32 bits, and an address is lane << 16 | column. `kCtas` is the CTA group: with
// 2, the first CTA of a pair issues each MMA, copy and commit for both, and they use the same addresses.
#pragma once

#include "kernels/ptx/tma.cuh"

namespace gemmsmith::ptx {

// A whole warp of each CTA calls it, once. It blocks until there is room, and writes the address to shared memory.
template <int kCtas>
DEVICE_INLINE void allocate_tmem(u32 slot, int columns) {
    asm volatile(
        "tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;"
        "tcgen05.relinquish_alloc_permit.cta_group::%2.sync.aligned;"
        :
        : "r"(slot), "r"(columns), "n"(kCtas)
        : "memory");
}

template <int kCtas>
DEVICE_INLINE void free_tmem(u32 address, int columns) {
    asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns), "n"(kCtas)
                 : "memory");
}

// A barrier orders two threads' accesses to TMEM only with the first of these before it, and the second after it.
DEVICE_INLINE void tmem_fence_before_sync() {
    asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

DEVICE_INLINE void tmem_fence_after_sync() {
    asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

constexpr int kTmemLoadColumns = 16;

// Thread i gets columns of lane i, counted from the address. Warp w reaches only the 32 lanes from 32 * (w % 4) on.
// The wait is in the same statement, since the compiler cannot see that the registers are not valid before it.
DEVICE_INLINE void load_tmem(float* to, u32 address) {
    asm volatile(
        "tcgen05.ld.sync.aligned.32x32b.x16.b32"
        " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, [%16];"
        "tcgen05.wait::ld.sync.aligned;"
        : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]), "=f"(to[4]), "=f"(to[5]), "=f"(to[6]), "=f"(to[7]),
          "=f"(to[8]), "=f"(to[9]), "=f"(to[10]), "=f"(to[11]), "=f"(to[12]), "=f"(to[13]), "=f"(to[14]), "=f"(to[15])
        : "r"(address)
        : "memory");
}

// The low word of the shared-memory descriptor of what starts at this address. Offsets are added in units of 16 bytes.
DEVICE_INLINE u32 handle_of(u32 address) {
    return (address & 0x3FFFF) >> 4;
}

// With no swizzle, for groups of 8 lines that are `stride` bytes apart. Bit 46 is always set.
DEVICE_INLINE u64 unswizzled_descriptor_of(u32 handle, u32 stride) {
    return u64{1} << 46 | u64{stride / 16} << 32 | handle;
}

// For MMA `step` of a block of K, in a tile with the 128-byte swizzle. A line of a transposed tile is 64 rows of a
// 16-bit type at one K, and its boxes of 64 lines follow each other.
DEVICE_INLINE u64 tile_descriptor(u32 handle, int step, bool transposed) {
    constexpr u64 kSwizzle = u64{2} << 61;
    constexpr u32 kToNextBox = (64 * 128 / 16) << 16;
    const u32 offset = transposed ? kToNextBox + step * (16 * 128 / 16) : step * (32 / 16);
    return kSwizzle | unswizzled_descriptor_of(handle + offset, 8 * 128);
}

// One thread multiplies 32 bytes of K. Unless it `adds`, it overwrites the accumulator.
template <int kCtas, bool kFp8>
DEVICE_INLINE void mma(u32 accumulator, u64 left, u64 right, u32 instruction, bool adds) {
    if constexpr (kFp8) {
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %4, 0; tcgen05.mma.cta_group::%5.kind::f8f6f4 [%0], %1, %2, %3, p; }"
            :
            : "r"(accumulator), "l"(left), "l"(right), "r"(instruction), "r"(u32{adds}), "n"(kCtas)
            : "memory");
    } else {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; tcgen05.mma.cta_group::%5.kind::f16 [%0], %1, %2, %3, p; }"
                     :
                     : "r"(accumulator), "l"(left), "l"(right), "r"(instruction), "r"(u32{adds}), "n"(kCtas)
                     : "memory");
    }
}

// Where both operands' UE8M0 scales are in TMEM, and which byte of each row's word an MMA takes.
struct MmaScales {
    u32 left;
    u32 right;
    int byte;
};

// `scale_vec::1X` is the name that CUDA 12.8 knows for `block32`.
template <int kCtas>
DEVICE_INLINE void block_scaled_mma(u32 accumulator, u64 left, u64 right, u32 instruction, MmaScales scales,
                                    bool adds) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %6, 0;"
        "tcgen05.mma.cta_group::%7.kind::mxf8f6f4.block_scale."
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1209
        "block32"
#else
        "scale_vec::1X"
#endif
        " [%0], %1, %2, %3, [%4], [%5], p; }"
        :
        : "r"(accumulator), "l"(left), "l"(right), "r"(instruction | scales.byte << 29 | scales.byte << 4),
          "r"(scales.left), "r"(scales.right), "r"(u32{adds}), "n"(kCtas)
        : "memory");
}

// Copies the words of scales of 128 rows into four columns of TMEM. In shared memory, row r's word is at
// 4 * (r % 32) + r / 32. It runs before the MMAs that this thread issues later.
template <int kCtas>
DEVICE_INLINE void copy_scales_to_tmem(u32 to, u32 handle) {
    asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;" ::"r"(to),
                 "l"(unswizzled_descriptor_of(handle, 8 * 16)), "n"(kCtas)
                 : "memory");
}

// Arrives on the barrier, in each CTA of the group, once all of this thread's MMAs and copies so far are done.
template <int kCtas>
DEVICE_INLINE void commit_mmas(Barrier done) {
    if constexpr (kCtas == 1) {
        asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(done.address)
                     : "memory");
    } else {
        constexpr u16 kBothCtas = 0b11;
        asm volatile(
            "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
            :
            : "r"(done.address), "h"(kBothCtas)
            : "memory");
    }
}

// A TMA load into this CTA whose barrier, from address_in_cta, may be in the other CTA of its pair.
DEVICE_INLINE void tma_load_in_pair(u32 to, const TensorMap& map, BoxOrigin at, Barrier full, CachePolicy policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;"
        :
        : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(full.address), "l"(static_cast<u64>(policy))
        : "memory");
}

}  // namespace gemmsmith::ptx
