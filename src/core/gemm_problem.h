// The one description of a matrix product that every GEMM call becomes, and every backend takes:
//
//     d[i, j] = c[i, j] + alpha * sum_k a[i, k] * b[j, k] + bias[j]
//
// It has been checked, so a backend trusts it.
#pragma once

#include <cstdint>

#include "core/tensor.h"

namespace gemmsmith {

constexpr int kScaleBlock = 128;  // elements of K that share a scale

// The largest M, N or K. It leaves room for a tile past the edge in the kernels' 32-bit coordinates.
constexpr std::int64_t kMaxExtent = (std::int64_t{1} << 31) - 4096;
// The largest M * N. It keeps the number of tiles within 32 bits.
constexpr std::int64_t kMaxOutputElements = std::int64_t{1} << 38;

// Element [row, column] is at data + row * row_stride + column * column_stride, counted in elements.
// Strides are never negative, and that of a dimension of size 1 means nothing.
struct Matrix {
    void* data = nullptr;  // null when absent
    DType dtype = DType::kFP32;
    std::int64_t row_stride = 0;
    std::int64_t column_stride = 0;
};

// Element [i, k] stands for values[i, k] * scales[i / rows_per_scale, k / kScaleBlock].
struct Operand {
    Matrix values;
    Matrix scales;  // FP32
    int rows_per_scale = 1;
};

struct GemmProblem {
    const char* call = "";  // the public function's name, for messages
    Device device;
    std::int64_t m = 0;  // positive
    std::int64_t n = 0;  // positive
    std::int64_t k = 0;  // may be 0, and then a and b are not examined
    Operand a;           // [m, k]
    Operand b;           // [n, k]
    Matrix d;            // [m, n], column stride 1
    Matrix c;            // absent, or d itself, or apart from d; d's dtype, column stride 1
    Matrix bias;         // absent, or one row of n; BF16, FP16 or FP32
    float alpha = 1;
    bool constant_weights = false;  // no earlier kernel still writes b or its scales
};

}  // namespace gemmsmith
