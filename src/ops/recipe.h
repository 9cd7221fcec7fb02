#pragma once

#include "ops/gemm.h"

namespace gemmsmith::ops {

// How many rows of each operand share a scale. Along K, kScaleBlock elements always do.
struct Granularity {
    int a_rows = 1;
    int b_rows = 128;
};

// Checks how the recipe is spelled, and that it is supported.
Granularity granularity_of(const char* call, const Recipe& recipe);

}  // namespace gemmsmith::ops
