// The one description of a matrix product that every GEMM call becomes, and every backend takes:
//
//     d[i, j] = beta * c[i, j] + alpha * sum_k a[i, k] * b[j, k] + bias[j]
//
// It has been checked, so a backend trusts it. Only the values behind `Groups::layout` may be anything.
#pragma once

#include <cstdint>

#include "core/tensor.h"
#include "kernels/common/column_gaps.h"
#include "kernels/common/schedule/grouping.h"

namespace gemmsmith {

// The largest M, N or K. It leaves room for a tile past the edge in the kernels' 32-bit coordinates.
constexpr std::int64_t kMaxExtent = (std::int64_t{1} << 31) - 4096;
// The most elements of d, over all its groups. It keeps the number of tiles within 32 bits.
constexpr std::int64_t kMaxOutputElements = std::int64_t{1} << 38;
constexpr std::int64_t kMaxGroups = std::int64_t{1} << 16;

// Element [group, row, column] is at data + group * group_stride + row * row_stride + column * column_stride, counted
// in elements. Strides are never negative, and that of a dimension of size 1 means nothing.
struct Matrix {
    void* data = nullptr;  // null when absent
    DType dtype = DType::kFP32;
    std::int64_t row_stride = 0;
    std::int64_t column_stride = 0;
    std::int64_t group_stride = 0;  // only for a matrix that the grouping gives to each group
};

// Element [i, k] stands for values[i, k] * scales[i / rows_per_scale, k / k_per_scale].
//
// On a GPU the values are both quantised, of any kinds, or of one type. FP32 values are rounded to TF32.
// Quantised values have scales, except in cuBLASLt, and are never kSymmetric or kSummed.
//
// ops::run leaves a GPU only one kind of FP4: a b that is paired along K, with column stride 1, whose data and other
// strides are multiples of 16 bytes, and not in groups along K. It leaves scales packed only for such a b in blocks of
// 1 x 32, so that a word covers 128 of K. Its unused bytes mean nothing. All other scales are FP32 by then.
struct Operand {
    Matrix values;
    Matrix scales;                  // FP32, or packed UE8M0
    int rows_per_scale = 1;         // 1 for a; 1, 32 or 128 for b
    int k_per_scale = kScaleBlock;  // or kMxScaleBlock
    bool pairs_rows = false;        // a byte of FP4 holds two rows, not two columns. No backend sees that
    bool shuffled_scales = false;   // see shuffled_row; only for a b with scales for each row, in whole runs of 128
};

// kernels/common/schedule/grouping.h says what each kind means.
struct Groups {
    Grouping kind = Grouping::kNone;
    std::int64_t count = 1;                // positive; for kSummed, count * round_up(k, 64) is within kMaxExtent
    const std::int32_t* layout = nullptr;  // contiguous, on the problem's device; null for groups of one size
    std::int64_t alignment = 1;            // the alignment setting, from 1 to kMaxExtent; a hint for kRowIndices
    std::int64_t expected_rows = 0;        // of a group; only a hint, and 0 for none
    bool constant_layout = false;          // no earlier kernel still writes the layout

    // For groups along K.
    bool packed = false;               // each group is its own row-major matrix, and the values' strides mean nothing
    std::int64_t scale_blocks = 0;     // the scales' size along K; 0 without scales
    std::int64_t scale_alignment = 1;  // see blocks_of_group
    bool lengths_fit_16 = false;       // the caller's host copy of the lengths says that all are multiples of 16
};

struct GemmProblem {
    const char* call = "";  // the public function's name, for messages
    Device device;
    std::int64_t m = 0;  // positive; a group's capacity for kMasked
    std::int64_t n = 0;  // positive
    std::int64_t k = 0;  // may be 0, and then a and b are not examined; over all groups for groups along K
    Operand a;           // [m, k]
    Operand b;           // [n, k]
    Matrix d;            // [m, n], column stride 1
    Matrix c;            // absent, or d itself, or apart from d; d's dtype, column stride 1. Not with groups of rows
    Matrix bias;         // absent, or one row of n; BF16, FP16 or FP32. Not with groups
    float alpha = 1;
    float beta = 1;   // never 0: c is then absent
    ColumnGaps gaps;  // only for FP8 without groups, c or bias. With them d is wider than n, but within kMaxExtent
    bool constant_weights = false;  // no earlier kernel still writes b or its scales
    Groups groups;
};

}  // namespace gemmsmith
