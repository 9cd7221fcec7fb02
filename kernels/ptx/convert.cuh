// Conversions between FP32 and the output types, rounding to nearest even.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/ptx/memory.cuh"

namespace gemmsmith::ptx {

// Byte i of the result is the byte of (high, low) that nibble i of `selector` names, or its sign if bit 3 is set.
DEVICE_INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 bytes = 0;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
}

template <DType kType>
DEVICE_INLINE u32 pack_pair(float low, float high) {
    u32 pair = 0;
    if constexpr (kType == DType::kBF16) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
}

// Subnormal values are kept. SM80 has no plain multiplication of BF16, so this adds -0.
DEVICE_INLINE u32 multiply_bf16_pairs(u32 left, u32 right) {
    u32 product = 0;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(left), "r"(right), "r"(0x80008000));
    return product;
}

// An element's bits. Loading is separate from converting, so that many loads can be in flight before the first use.
DEVICE_INLINE u32 load_bits(const u8* from, DType type) {
    return type == DType::kFP32 ? load_global_32(from) : load_global_16(from);
}

DEVICE_INLINE float to_float(u32 bits, DType type) {
    if (type == DType::kFP16) {
        float value = 0;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(bits)));
        return value;
    }
    return __uint_as_float(type == DType::kBF16 ? bits << 16 : bits);
}

template <DType kType>
DEVICE_INLINE void store_element(u8* to, float value) {
    if constexpr (kType == DType::kFP32) {
        asm volatile("st.global.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
    } else {
        const auto bits = static_cast<u16>(pack_pair<kType>(value, 0));
        asm volatile("st.global.b16 [%0], %1;" ::"l"(to), "h"(bits) : "memory");
    }
}

// With a predicate and not a branch, for use inside a mainloop.
template <DType kType>
DEVICE_INLINE void store_element_if(bool stores, u8* to, float value) {
    if constexpr (kType == DType::kFP32) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1; }"
                     :
                     : "l"(to), "f"(value), "r"(static_cast<u32>(stores))
                     : "memory");
    } else {
        const auto bits = static_cast<u16>(pack_pair<kType>(value, 0));
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1; }"
                     :
                     : "l"(to), "h"(bits), "r"(static_cast<u32>(stores))
                     : "memory");
    }
}

}  // namespace gemmsmith::ptx
