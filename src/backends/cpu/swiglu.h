#pragma once

#include <cmath>

namespace gemmsmith::cpu {

// The comparisons are so written that a NaN stays one.
inline float swiglu(float gate, float up, float limit) {
    gate = gate > limit ? limit : gate;
    up = std::abs(up) > limit ? std::copysign(limit, up) : up;
    return gate / (1 + std::exp(-gate)) * up;
}

}  // namespace gemmsmith::cpu
