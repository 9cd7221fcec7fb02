// For each split s, over its run of K (see SplitRuns in kernels/generic/prenorm/params.h):
//
//     d[s, i, j] = sum_k a[i, k] * tf32(b[j, k])        squares[s, i] = sum_k a[i, k]^2
//
// It has been checked, so a backend trusts it.
#pragma once

#include <cstdint>

#include "core/problems/gemm.h"

namespace gemmsmith {

struct PrenormProblem {
    const char* call = "";  // the public function's name, for messages
    Device device;
    int m = 0;  // positive
    int n = 0;
    int k = 0;
    int splits = 1;  // positive. Over all of them, d has at most kMaxExtent tiles of 16 x 8
    // A matrix that has no elements is absent.
    Matrix a;        // BF16 [m, k]
    Matrix b;        // FP32 [n, k]
    Matrix d;        // FP32 [m, n] for each split, column stride 1
    Matrix squares;  // FP32 [splits, m]
};

}  // namespace gemmsmith
