#pragma once

#include <cmath>

namespace gemmsmith::cpu {

// silu(min(gate, limit)) * min(max(up, -limit), limit), with comparisons that let a NaN through.
inline float swiglu(float gate, float up, float limit) {
    gate = gate > limit ? limit : gate;
    up = std::abs(up) > limit ? std::copysign(limit, up) : up;
    return gate / (1 + std::exp(-gate)) * up;
}

}  // namespace gemmsmith::cpu
