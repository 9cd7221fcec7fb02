// A strided matrix as kernels take it, or one matrix for each group. The host makes one with view_of()
// (core/view_of.h).
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/integers.h"

namespace gemmsmith {

// Strides count bytes.
struct MatrixView {
    u8* data = nullptr;  // null when absent
    i64 row_stride = 0;
    i64 column_stride = 0;
    i64 group_stride = 0;

    [[nodiscard]] constexpr u8* at(i64 row, i64 column) const {
        return data + row * row_stride + column * column_stride;
    }
    [[nodiscard]] constexpr u8* at(int group, int row, int column) const {
        return data + group * group_stride + row * row_stride + column * column_stride;
    }
};

// For kernels that learn the element type and the alignment at run time.
struct TypedView : MatrixView {
    DType type = DType::kFP32;
    bool has_vectors = false;  // rows are contiguous and start at multiples of 16 bytes
};

}  // namespace gemmsmith
