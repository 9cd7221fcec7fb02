// The codes of FP4, for the kernels and the CPU. The low three bits count the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
// The fourth is the sign.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

#include "kernels/common/arithmetic.h"
#include "kernels/common/quantizing.h"

namespace gemmsmith {

// The nearest code to a value whose magnitude is at most 7. Ties go to the even code, and there is no -0.
// Codes grow as 2x up to 2, as x + 2 up to 4, and then as x / 2 + 4, which is always the least of the three.
inline u32 round_to_e2m1(float value) {
    constexpr float kRounder = 0x1p23F;  // its ULP is 1
    const float magnitude = fabsf(value);
    const u32 small = bits_of_float(2 * magnitude + kRounder);
    const u32 middle = bits_of_float(magnitude + (2 + kRounder));
    const u32 large = bits_of_float(magnitude / 2 + (4 + kRounder));
    return smaller(smaller(small, middle), large) - bits_of_float(kRounder) + (value < -0.25F ? 8 : 0);
}

// Only the low four bits count. The code of -0 gives +0.
constexpr float value_of_e2m1(u32 code) {
    constexpr u32 kHalves = 0xc8643210;  // twice each magnitude, from the lowest nibble up
    const float magnitude = static_cast<float>(kHalves >> 4 * (code & 7) & 15) / 2;
    return (code & 15) > 8 ? -magnitude : magnitude;
}

}  // namespace gemmsmith
