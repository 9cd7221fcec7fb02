#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/integers.h"

namespace gemmsmith {

// Divides by multiplying. It is exact while the dividend times the divisor is below 2^31.
struct Divisor {
    u32 reciprocal;

    static constexpr Divisor of(int divisor) { return {static_cast<u32>(ceil_div(i64{1} << 31, divisor))}; }
    [[nodiscard]] constexpr int divide(int dividend) const {
        const u32 doubled = 2U * dividend;
        return static_cast<int>(u64{doubled} * reciprocal >> 32);
    }
};

}  // namespace gemmsmith
