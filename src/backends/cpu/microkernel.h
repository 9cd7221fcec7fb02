// The CPU backend's inner loop. It multiplies one K block of some rows of a by a strip of kStripWidth rows of b.
#pragma once

#include <span>

#include "kernels/common/dtype.h"

namespace gemmsmith::cpu {

constexpr int kStripWidth = 32;  // columns of the output

struct MicrokernelArguments {
    const float* a;         // [rows, kScaleBlock]
    const float* a_scales;  // [rows]
    const float* b;         // [depth, kStripWidth]
    const float* b_scales;  // [kStripWidth]
    float* accumulator;     // [rows, kStripWidth]
    int rows;
    int depth;  // the elements of K in this block, up to kScaleBlock
};

// accumulator[i, j] = fma(partial, a_scales[i] * b_scales[j], accumulator[i, j]), where `partial` adds
// a[i, k] * b[k, j] in ascending k. Products of 8-bit, 16-bit and TF32 values are exact in FP32 unless they leave its
// range, so every instruction set gives the same bits.
using Microkernel = void (*)(const MicrokernelArguments&);

// One for each instruction set that this processor has, the fastest last.
std::span<const Microkernel> microkernels();

}  // namespace gemmsmith::cpu
