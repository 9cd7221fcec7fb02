// Moves values between a caller's matrices, of any format and strides, and FP32 buffers.
#pragma once

#include <cstdint>

#include "core/view_of.h"

namespace gemmsmith::cpu {

// A rectangle of a matrix.
struct Region {
    std::int64_t row = 0;
    std::int64_t column = 0;
    int rows = 0;
    int columns = 0;
};

// Puts the region's element [i, j] at out[i * row_step + j * column_step]. Takes FP8, BF16, FP16 and FP32.
void load(const Matrix& matrix, const Region& region, float* out, int row_step, int column_step);

// The same for the unscaled values of a GEMM operand, as tensor cores read them: FP32 is rounded to the nearest TF32
// value, ties to even. With FP4, the region counts values and not bytes.
void load_values(const Operand& operand, const Region& region, float* out, int row_step, int column_step);

// The scale of the operand's element [row, k], or 1 if it has no scales.
float scale_of(const Operand& operand, int row, int k);

// Rounds `count` values into a row of a BF16, FP16 or FP32 matrix whose column stride is 1.
void store_row(const float* values, int count, const Matrix& matrix, std::int64_t row, std::int64_t column);

}  // namespace gemmsmith::cpu
