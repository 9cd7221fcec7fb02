#pragma once

#include "kernels/common/integers.h"

namespace gemmsmith {

// Vectors can be stored around gaps only if tiles and gaps start at multiples of this many columns.
constexpr int kGapColumns = 64;

// The GEMM's columns are heads of left + right. In d, each head has `mid` more between those, which are left alone.
struct ColumnGaps {
    int left = 0;
    int mid = 0;  // 0 for no gaps, and then the other two mean nothing
    int right = 0;

    // The column of d that a column of the product goes to.
    [[nodiscard]] constexpr int place(int column) const {
        return mid == 0 ? column : column + static_cast<int>((static_cast<u32>(column) + right) / (left + right)) * mid;
    }

    // Of d, for a product with n columns.
    [[nodiscard]] constexpr int width(int n) const { return mid == 0 ? n : n + n / (left + right) * mid; }
};

}  // namespace gemmsmith
