// Conversions between FP32 and the narrow formats. Narrowing rounds to nearest, ties to even.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

namespace gemmsmith::cpu {

// The value of a sign bit, an exponent and a mantissa, for a format that has no infinity or NaN.
template <int kExponentBits, int kMantissaBits>
constexpr float finite_value(std::uint32_t code) {
    constexpr std::uint32_t kBias = (1U << (kExponentBits - 1)) - 1;
    constexpr std::uint32_t kSignBit = 1U << (kExponentBits + kMantissaBits);
    constexpr float kSmallest = 1.0F / static_cast<float>(1U << (kBias - 1 + kMantissaBits));
    const std::uint32_t magnitude = code & (kSignBit - 1);
    const bool subnormal = magnitude < (1U << kMantissaBits);
    const float value = subnormal ? static_cast<float>(magnitude) * kSmallest
                                  : std::bit_cast<float>((magnitude << (23 - kMantissaBits)) + ((127 - kBias) << 23));
    return (code & kSignBit) != 0 ? -value : value;
}

constexpr float from_fp16(std::uint16_t code) {
    if ((code & 0x7C00U) == 0x7C00U) {
        return std::bit_cast<float>(((code & 0x8000U) << 16) | 0x7F800000U | ((code & 0x3FFU) << 13));
    }
    return finite_value<5, 10>(code);
}

constexpr float from_bf16(std::uint16_t code) {
    return std::bit_cast<float>(std::uint32_t{code} << 16);
}

// E4M3 has no infinity, and one NaN of each sign.
constexpr float from_e4m3(std::uint8_t code) {
    return (code & 0x7FU) == 0x7FU ? std::numeric_limits<float>::quiet_NaN() : finite_value<4, 3>(code);
}

// E5M2 is the upper byte of FP16.
constexpr float from_e5m2(std::uint8_t code) {
    return from_fp16(static_cast<std::uint16_t>(code << 8));
}

// The low four bits of `code`. E2M1 has no infinity and no NaN.
constexpr float from_e2m1(std::uint8_t code) {
    return finite_value<2, 1>(code & 0xFU);
}

// bits / 2^shift, to nearest with ties to even.
constexpr std::uint32_t shift_rounding(std::uint32_t bits, std::uint32_t shift) {
    return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1U)) >> shift;
}

constexpr std::uint16_t to_bf16(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const bool nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
    return static_cast<std::uint16_t>(nan ? 0x7FC0U : shift_rounding(bits, 16));
}

constexpr std::uint16_t to_fp16(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
    const int exponent = static_cast<int>(magnitude >> 23) - 127;
    std::uint32_t code = 0;
    if (magnitude > 0x7F800000U) {
        code = 0x7E00U;  // NaN
    } else if (exponent > 15) {
        code = 0x7C00U;  // infinity
    } else if (exponent >= -14) {
        code = shift_rounding(magnitude - ((127U - 15U) << 23), 13);  // a carry steps the exponent, even to infinity
    } else if (exponent >= -25) {
        code = shift_rounding((magnitude & 0x7FFFFFU) | 0x800000U, -1 - exponent);  // in units of 2^-24
    }
    return static_cast<std::uint16_t>(((bits >> 16) & 0x8000U) | code);
}

}  // namespace gemmsmith::cpu
