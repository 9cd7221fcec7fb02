// Moves values between a caller's matrices, of any format and strides, and FP32 buffers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problems/gemm.h"
#include "kernels/common/ue8m0.h"

namespace gemmsmith::cpu {

// A rectangle of a matrix.
struct Window {
    std::int64_t row = 0;
    std::int64_t column = 0;
    int rows = 0;
    int columns = 0;
};

// The submatrix that starts at [group, row, column]. An absent matrix stays absent. It may be on any device.
inline Matrix shifted(Matrix matrix, std::int64_t group, std::int64_t row, std::int64_t column) {
    if (matrix.data != nullptr) {
        const std::int64_t offset =
            group * matrix.group_stride + row * matrix.row_stride + column * matrix.column_stride;
        matrix.data = static_cast<std::byte*>(matrix.data) + offset * bytes_of(matrix.dtype);
    }
    return matrix;
}

// How many K blocks one element of a matrix of scales covers: four for packed UE8M0, and otherwise one.
inline int blocks_per_element(const Matrix& scales) {
    return scales.dtype == DType::kInt32 ? kScalesPerWord : 1;
}

// The columns that an operand's scales have in memory, for a positive k.
inline int scale_columns(const Operand& operand, int k) {
    return operand.format.scale_column(k - 1) / blocks_per_element(operand.scales) + 1;
}

// Puts the window's element [i, j] at out[i * row_step + j * column_step]. Takes FP8, BF16, FP16 and FP32.
void load(const Matrix& matrix, const Window& window, float* out, int row_step, int column_step);

// The same for the unscaled values of a GEMM operand, as tensor cores read them: FP32 is rounded to the nearest TF32
// value, ties to even. With FP4, the window counts values and not bytes.
void load_values(const Operand& operand, const Window& window, float* out, int row_step, int column_step);

// The scale of the operand's element [row, k], or 1 if it has no scales.
float scale_of(const Operand& operand, int row, int k);

// Rounds `count` values into a row of a BF16, FP16 or FP32 matrix whose column stride is 1.
void store_row(const float* values, int count, const Matrix& matrix, std::int64_t row, std::int64_t column);

}  // namespace gemmsmith::cpu
