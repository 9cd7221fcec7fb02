#pragma once

#include "ops/gemm.h"

namespace gemmsmith::ops {

constexpr int kBlockRows = 128;  // of a weight that has one scale for each square block

// How many rows of each operand share a scale. Along K, kScaleBlock elements always do.
struct Granularity {
    int a_rows = 1;
    int b_rows = kBlockRows;
};

// Checks how the recipe is spelled, and that it is supported. An empty one gives `fallback`.
Granularity granularity_of(const char* call, const Recipe& recipe, Granularity fallback = {});

}  // namespace gemmsmith::ops
