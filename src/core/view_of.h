// Views of a problem's matrices, on any device. None of these reads an element.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problems/gemm.h"
#include "kernels/common/matrix_view.h"
#include "kernels/common/ue8m0.h"

namespace gemmsmith {

// The matrix as kernels take it, with strides in bytes.
inline TypedView view_of(const Matrix& matrix) {
    const int bytes = bytes_of(matrix.dtype);
    const MatrixView view{.data = static_cast<u8*>(matrix.data),
                          .row_stride = matrix.row_stride * bytes,
                          .column_stride = matrix.column_stride * bytes,
                          .group_stride = matrix.group_stride * bytes};
    const bool aligned = reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0 && view.row_stride % 16 == 0;
    return {view, matrix.dtype, aligned && matrix.column_stride == 1};
}

// The inverse, for a view of one matrix.
inline Matrix matrix_of(const TypedView& view) {
    const int bytes = bytes_of(view.type);
    return {view.data, view.type, view.row_stride / bytes, view.column_stride / bytes};
}

// The submatrix that starts at [group, row, column]. An absent matrix stays absent.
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

}  // namespace gemmsmith
