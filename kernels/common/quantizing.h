// The rule of block-scaled FP8, which the CPU and every kernel share so that their bits agree:
//
//     scale = max(max|x| / 448, 2^-126)        code = round_to_e4m3(x * (1 / scale))
//
// FP4 has 6 in place of 448. A NaN or an infinity in a block makes its scale a NaN or an infinity too.
#pragma once

#include "kernels/common/integers.h"

namespace gemmsmith {

constexpr float kLargestE4M3 = 448;
constexpr float kLargestE2M1 = 6;
// FP32's least normal number. A UE8M0 byte holds that, and its reciprocal is finite, so a block of zeros gets codes of
// zero. The product of two scales may be subnormal, so no kernel may flush those to zero.
constexpr float kLeastScale = 0x1p-126F;
constexpr float kLeastMagnitude = kLargestE4M3 * kLeastScale;

template <typename To, typename From>
constexpr To with_same_bits(From value) {
#if defined(__CUDACC_RTC__) && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ < 1204  // it may lack the builtin
    To result{};
    memcpy(&result, &value, sizeof(result));
    return result;
#else
    return __builtin_bit_cast(To, value);
#endif
}

constexpr u32 bits_of_float(float value) {
    return with_same_bits<u32>(value);
}

constexpr float float_of_bits(u32 bits) {
    return with_same_bits<float>(bits);
}

// `magnitude` is the block's largest absolute value, and `largest` that of a code. `ue8m0` rounds the scale up to a
// power of two.
constexpr float block_scale(float magnitude, bool ue8m0, float largest = kLargestE4M3) {
    constexpr u32 kMantissa = 0x7fffff;
    constexpr u32 kInfinity = 0x7f800000;
    const float scale = (magnitude < largest * kLeastScale ? largest * kLeastScale : magnitude) / largest;
    const u32 bits = bits_of_float(scale);
    return ue8m0 && bits < kInfinity ? float_of_bits((bits + kMantissa) & ~kMantissa) : scale;
}

// Rounds to nearest even, saturating at 448, as the cvt instruction of SM89 and later does.
constexpr u32 round_to_e4m3(float value) {
    constexpr float kLeastNormal = 0x1p-6F;
    constexpr float kSubnormalRounder = 0x1p14F;  // its ULP is E4M3's least subnormal
    constexpr int kDroppedBits = 20;
    const u32 sign = bits_of_float(value) >> 24 & 0x80;
    const u32 bits = bits_of_float(value) & 0x7fffffff;
    const float magnitude = float_of_bits(bits);
    if (magnitude < kLeastNormal) {
        return sign | (bits_of_float(magnitude + kSubnormalRounder) - bits_of_float(kSubnormalRounder));
    }
    if (magnitude < kLargestE4M3) {
        const u32 rounded = bits + (1U << (kDroppedBits - 1)) - 1 + (bits >> kDroppedBits & 1);
        return sign | ((rounded >> kDroppedBits) - ((127 - 7) << 3));
    }
    return magnitude >= kLargestE4M3 ? sign | 0x7e : 0x7f;
}

}  // namespace gemmsmith
