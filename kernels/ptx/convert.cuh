// Conversions between floating-point types, rounding to nearest even, and the loads and stores that convert.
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

DEVICE_INLINE u32 multiply_add_fp16_pairs(u32 left, u32 right, u32 addend) {
    u32 result = 0;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(left), "r"(right), "r"(addend));
    return result;
}

// The low (0) or high (1) two FP8 values of a word as two FP16 values. It is exact, and keeps NaN and infinity.
template <DType kType, int kHalf>
DEVICE_INLINE u32 widen_fp8(u32 word) {
    if constexpr (kType == DType::kE5M2) {
        return permute_bytes(word, 0, kHalf == 0 ? 0x1404 : 0x3424);
    } else if constexpr (kInstructionSet >= 89) {
        u16 halves[2];
        u32 pair = 0;
        asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[kHalf]));
        return pair;
    } else {
        // With its fields moved into place a value is 256 times too small, subnormals included. NaN's code then reads
        // as 480, the only one that overflows when the value is multiplied by about 2048 / 15. Taking 2033 / 2048 of
        // that product from itself turns infinity into NaN, and rounds back to each of the other values. -0 becomes +0.
        const u32 small = permute_bytes(word, 0, kHalf == 0 ? 0x9180 : 0xb3a2) << 7 & 0xbf80bf80;
        const u32 large = multiply_add_fp16_pairs(small, 0x78447844, small);
        return multiply_add_fp16_pairs(large, 0xbbf1bbf1, large);
    }
}

// The low (0) or high (1) four FP4 values of a word as four FP8 values, in order. It is exact.
template <int kHalf, DType kType = DType::kE5M2>
DEVICE_INLINE u32 widen_fp4(u32 word) {
    // The codes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, from the lowest byte up.
    constexpr u64 kCodes = kType == DType::kE5M2 ? 0x464442403e3c3800 : 0x4c4844403c383000;
    const u32 magnitudes = permute_bytes(kCodes & 0xffffffff, kCodes >> 32, (word & 0x77777777) >> 16 * kHalf);
    return magnitudes | (permute_bytes(word << 4, word, kHalf == 0 ? 0x5140 : 0x7362) & 0x80808080);
}

// Ties go to even. The tensor cores would just drop the low bits.
DEVICE_INLINE u32 round_to_tf32(u32 bits) {
    if constexpr (kInstructionSet >= 90) {
        u32 rounded = 0;
        asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
        return rounded;
    } else {
        // Older GPUs can only round ties away from zero.
        return isnan(__uint_as_float(bits)) ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
    }
}

// An element's bits. Loading is separate from converting, so that many loads can be in flight before the first use.
DEVICE_INLINE u32 load_bits(const u8* from, DType type) {
    return type == DType::kFP32 ? load_global_32(from) : load_global_16(from);
}

// An int32 or an int64.
DEVICE_INLINE i64 load_integer(const u8* from, DType type) {
    const u32 low = load_global_32(from);
    const u32 high = load_global_32(from + (type == DType::kInt64 ? 4 : 0));
    return type == DType::kInt64 ? static_cast<i64>(u64{high} << 32 | low) : static_cast<int>(low);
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
