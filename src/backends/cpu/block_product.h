// The CPU backend's inner loop: one K block of some rows of A, times one strip of rows of B.
#pragma once

#include <span>

#include "core/problems/gemm.h"

namespace gemmsmith::cpu {

constexpr int kStripWidth = 32;  // columns of the output

struct BlockProduct {
    const float* a;         // [rows, kScaleBlock]
    const float* a_scales;  // [rows]
    const float* b;         // [depth, kStripWidth]
    const float* b_scales;  // [kStripWidth]
    float* sums;            // [rows, kStripWidth]
    int rows;
    int depth;  // the elements of K in this block, up to kScaleBlock
};

// sums[i, j] = fma(partial, a_scales[i] * b_scales[j], sums[i, j]), where `partial` adds a[i, k] * b[k, j] in
// ascending k. Products of 8-bit, 16-bit and TF32 values are exact in FP32, short of its range, so every version gives
// the same bits.
using AddBlockProduct = void (*)(const BlockProduct&);

// The versions that this processor can run, from the plainest to the fastest.
std::span<const AddBlockProduct> block_product_versions();

}  // namespace gemmsmith::cpu
