// Hopper's asynchronous tensor-core instructions.
//
// `wgmma` itself names each accumulator register in its text, so no template can spell it for every width. The host
// writes it out for one kernel (src/backends/sm90/mma_source.cpp), as a struct that the kernel takes as `Mma`:
//
//     static void run(float (&d)[width / 2], u64 left, u64 right, bool add);
//
// With its left operand in registers it is run<bool add>(d, const u32 (&left)[4], u64 right).
// Accumulator i of a thread is at row 16 * warp + lane / 4 + 8 * (i / 2 % 2),
// and at column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include "kernels/ptx/base.cuh"

namespace gemmsmith::ptx {

// A tile's handle is the low word of its wgmma descriptor. Byte offsets are added to it in units of 16.
DEVICE_INLINE u32 tile_handle(u32 address) {
    return (address & 0x3FFFF) >> 4;
}

// The inverse of tile_handle, in the CTA's own shared memory.
DEVICE_INLINE u32 address_of_handle(u32 handle, u32 base) {
    return 16 * handle + (base & ~0x3FFFFU);
}

// The handle of the part of a tile from `row` on. Rows are 128 bytes apart, and in a transposed tile that holds for
// multiples of 64 rows.
DEVICE_INLINE u32 handle_of_row(u32 handle, int row) {
    return handle + row * (128 / 16);
}

constexpr int kMmasPerBlock = 4;  // each takes 32 bytes of K

// For a tile whose rows are kRowBytes of K, which is also the width of its swizzle. `bytes` is an offset into it.
template <int kRowBytes>
DEVICE_INLINE u64 descriptor_at(u32 handle, int bytes) {
    constexpr u64 kSwizzle = kRowBytes == 128 ? 1 : (kRowBytes == 64 ? 2 : 3);
    constexpr u64 kToNextEightRows = 8 * kRowBytes / 16;
    return kSwizzle << 62 | kToNextEightRows << 32 | (handle + bytes / 16);
}

// For step `step` of a block of K, in a tile with the 128-byte swizzle, whose groups of 8 lines are 1024 bytes apart.
// A line of a transposed tile is 64 rows at one K, and its boxes of 64 lines follow each other.
template <bool kTransposed = false>
DEVICE_INLINE u64 descriptor(u32 handle, int step) {
    constexpr u32 kToNextBox = (64 * 128 / 16) << 16;
    const u32 offset = kTransposed ? kToNextBox + step * (16 * 128 / 16) : step * (32 / 16);
    return descriptor_at<128>(handle + offset, 0);
}

// For a K-major tile with no swizzle, in which the rows of each 16 bytes of K follow each other. `to_next_chunk` is the
// distance to the next 16 bytes of K, in units of 16 bytes.
DEVICE_INLINE u64 unswizzled_descriptor(u32 handle, u32 to_next_chunk) {
    constexpr u64 kToNextEightRows = 8;
    return kToNextEightRows << 32 | (handle + (to_next_chunk << 16));
}

DEVICE_INLINE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE_INLINE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
DEVICE_INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler cannot see that a wait produces the accumulators. This stops it from moving their uses across one.
template <int kCount>
DEVICE_INLINE void pin(float (&registers)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
        asm volatile("" : "+f"(registers[i])::"memory");
    }
}

DEVICE_INLINE void pin(u32 (&fragment)[4]) {
    asm volatile("" : "+r"(fragment[0]), "+r"(fragment[1]), "+r"(fragment[2]), "+r"(fragment[3])::"memory");
}

}  // namespace gemmsmith::ptx
