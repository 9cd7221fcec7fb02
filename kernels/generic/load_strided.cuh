#pragma once

#include "kernels/ptx/memory.cuh"

namespace gemmsmith::generic {

// The fallback for misaligned or strided data and for the ends of rows: reads elements of kBytes one by one, `stride`
// bytes apart, into kWords words that start as zeros. Elements from `count` on are not read.
template <int kBytes, int kWords = 4>
DEVICE_INLINE void load_strided(u32* words, const u8* from, i64 stride, int count) {
    constexpr int kPerWord = 4 / kBytes;
#pragma unroll
    for (int i = 0; i < kWords * kPerWord; ++i) {
        if (i < count) {
            const u32 bits = kBytes == 1   ? ptx::load_global_8(from)
                             : kBytes == 2 ? ptx::load_global_16(from)
                                           : ptx::load_global_32(from);
            words[i / kPerWord] |= bits << 8 * kBytes * (i % kPerWord);
        }
        from += stride;
    }
}

}  // namespace gemmsmith::generic
