#pragma once

#include <cstdint>

#include "core/problems/gemm.h"
#include "kernels/common/matrix_view.h"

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

}  // namespace gemmsmith
