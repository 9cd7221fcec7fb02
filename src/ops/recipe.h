#pragma once

#include "ops/gemm.h"

namespace gemmsmith::ops {

// How many rows of each operand share a scale. Along K, kScaleBlock elements always do.
struct Granularity {
    int a_rows = 1;
    int b_rows = kScaleRows;
};

// Checks how the recipe is spelled, and that it is supported. An empty one gives `fallback`.
Granularity granularity_of(const char* call, const Recipe& recipe, Granularity fallback = {});

}  // namespace gemmsmith::ops
