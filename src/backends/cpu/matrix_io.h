// Moves values between a caller's matrix, of any strides, and FP32 buffers.
#pragma once

#include <cstdint>

#include "core/problems/gemm.h"

namespace gemmsmith::cpu {

// A rectangle of a matrix.
struct Window {
    std::int64_t row = 0;
    std::int64_t column = 0;
    int rows = 0;
    int columns = 0;
};

// Puts the window's element [i, j] at out[i * row_step + j * column_step]. Takes any floating-point dtype.
// FP4 must be paired along the columns, and the window counts its values.
void load(const Matrix& matrix, const Window& window, float* out, int row_step, int column_step);

// The same for a factor of a product. FP32 is rounded to the nearest TF32 value, ties to even.
void load_factors(const Matrix& matrix, const Window& window, float* out, int row_step, int column_step);

// Rounds `count` values into a row of a BF16, FP16 or FP32 matrix whose column stride is 1.
void store_row(const float* values, int count, const Matrix& matrix, std::int64_t row, std::int64_t column);

}  // namespace gemmsmith::cpu
