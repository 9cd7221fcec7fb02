// The codes of FP4, for the kernels and the CPU. The low three bits count the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
// The fourth is the sign.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

#include "kernels/common/arithmetic.h"
#include "kernels/common/quantizing.h"

namespace gemmsmith {

// The nearest codes to up to eight values, the first in the lowest bits. No magnitude may be above 7. Ties go to the
// even code, and there is no -0.
template <int kCount>
u32 round_to_e2m1(const float (&values)[kCount]) {
    constexpr float kRounder = 0x1p23F;  // its ULP is 1
    u32 codes = 0;
    u32 signs = 0;
    for (int i = kCount - 1; i >= 0; --i) {
        // Codes grow as 2x up to 2, as x + 2 up to 4, and then as x / 2 + 4: always as the least of the three.
        const float magnitude = fabsf(values[i]);
        const u32 small = bits_of_float(2 * magnitude + kRounder);
        const u32 middle = bits_of_float(magnitude + (2 + kRounder));
        const u32 large = bits_of_float(magnitude / 2 + (4 + kRounder));
        codes = 16 * codes + smaller(smaller(small, middle), large) - bits_of_float(kRounder);
        signs = signs << 4 | bits_of_float(values[i]) >> 28;
    }
    return codes | (signs & (codes + 0x77777777) & 0x88888888);  // adding 7 sets bit 3 of each code but 0
}

// Only the low four bits count. The code of -0 gives +0.
constexpr float value_of_e2m1(u32 code) {
    // With its fields moved into place a value is 2^126 times too small, the subnormal 0.5 included.
    return float_of_bits(static_cast<int>(code << 28) >> 6 & 0x81c00000) * 0x1p126F + 0.0F;
}

}  // namespace gemmsmith
