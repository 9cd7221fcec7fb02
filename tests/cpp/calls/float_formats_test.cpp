#include "backends/cpu/float_formats.h"

#include <gtest/gtest.h>

#include <cmath>

namespace gemmsmith::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A format's definition, in arithmetic. It gives the top exponent no special meaning.
double plain_value(int code, int exponent_bits, int mantissa_bits) {
    const int mantissa = code % (1 << mantissa_bits);
    const int exponent = (code >> mantissa_bits) % (1 << exponent_bits);
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const double sign = code >> (exponent_bits + mantissa_bits) == 0 ? 1 : -1;
    if (exponent == 0) {
        return sign * std::ldexp(mantissa, 1 - bias - mantissa_bits);
    }
    return sign * std::ldexp((1 << mantissa_bits) + mantissa, exponent - bias - mantissa_bits);
}

template <typename Code>
void expect_ieee_decoding(float (*decode)(Code), int exponent_bits, int mantissa_bits) {
    const int sign_bit = 1 << (exponent_bits + mantissa_bits);
    const int infinity = sign_bit - (1 << mantissa_bits);
    for (int code = 0; code < 2 * sign_bit; ++code) {
        const float value = decode(static_cast<Code>(code));
        if (code % sign_bit > infinity) {
            ASSERT_TRUE(std::isnan(value)) << code;
            continue;
        }
        const double plain = plain_value(code, exponent_bits, mantissa_bits);
        ASSERT_EQ(value, code % sign_bit == infinity ? plain * kInfinity : plain) << code;
        ASSERT_EQ(std::signbit(value), code >= sign_bit) << code;
    }
}

// Tries each value, and the floats at and beside the midpoint to the next one, up to infinity.
void expect_nearest_even(std::uint16_t (*encode)(float), int exponent_bits, int mantissa_bits) {
    const int infinity = 0x8000 - (1 << mantissa_bits);
    for (const int sign : {0, 0x8000}) {
        for (int code = sign; code < sign + infinity; ++code) {
            const double value = plain_value(code, exponent_bits, mantissa_bits);
            const auto middle = static_cast<float>((value + plain_value(code + 1, exponent_bits, mantissa_bits)) / 2);
            ASSERT_EQ(encode(static_cast<float>(value)), code);
            ASSERT_EQ(encode(std::nextafter(middle, 0.0F)), code);
            ASSERT_EQ(encode(middle), code + code % 2);
            ASSERT_EQ(encode(std::nextafter(middle, middle * kInfinity)), code + 1);
        }
    }
    EXPECT_EQ(encode(std::numeric_limits<float>::max()), infinity);
    EXPECT_EQ(encode(-kInfinity), 0x8000 + infinity);
    EXPECT_EQ(encode(std::numeric_limits<float>::denorm_min()), 0);
    for (const std::uint32_t nan : {0x7F800001U, 0x7FC00000U, 0xFFFFFFFFU}) {
        EXPECT_GT(encode(std::bit_cast<float>(nan)) % 0x8000, infinity);
    }
}

TEST(FloatFormats, DecodeEveryE4M3Code) {
    for (int code = 0; code < 256; ++code) {
        if (code % 128 == 127) {
            EXPECT_TRUE(std::isnan(from_e4m3(code)));
        } else {
            EXPECT_EQ(from_e4m3(code), plain_value(code, 4, 3)) << code;
        }
    }
    EXPECT_EQ(from_e4m3(0x7E), 448);
}

TEST(FloatFormats, DecodeEveryCodeOfTheIeeeFormats) {
    expect_ieee_decoding(from_e5m2, 5, 2);
    expect_ieee_decoding(from_fp16, 5, 10);
    expect_ieee_decoding(from_bf16, 8, 7);
}

TEST(FloatFormats, RoundToNearestEven) {
    expect_nearest_even(to_fp16, 5, 10);
    expect_nearest_even(to_bf16, 8, 7);
}

}  // namespace
}  // namespace gemmsmith::cpu
