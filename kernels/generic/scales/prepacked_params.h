#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/matrix_view.h"
#include "kernels/common/prepacked.h"

namespace gemmsmith {

// Restores the plain layout of a prepacked weight, for a GEMM that cannot read it.
struct WeightUnpacking {
    MatrixView codes;  // the rows of these two are slabs
    MatrixView scales;
    MatrixView plain_codes;
    MatrixView scale_words;
    int groups = 0;
    int rows = 0;
    int k = 0;

    // A thread takes 64 elements of two rows, which are 64 adjacent bytes.
    [[nodiscard]] constexpr int runs_in_row() const { return k / prepacked::kMultipleOfK; }
    [[nodiscard]] constexpr i64 runs() const { return i64{groups} * (rows / 2) * runs_in_row(); }
};

}  // namespace gemmsmith
