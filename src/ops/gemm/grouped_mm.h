// The GEMMs behind grouped_mm. Its groups start at any row, whatever the alignment setting says.
#pragma once

#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

inline constexpr const char* kGroupedMmName = "grouped_mm";

// a is [M, K] and b is [G, N, K]. `ends` has each group's end row, and rows of d past the last get zeros.
void multiply_row_groups(const GemmArguments& arguments, const Tensor& ends, const CallContext& context);

// a is [K, M], b is [K, N] and d is [G, M, N]. `padded_lengths` is as quantize_groups() writes it.
void multiply_padded_groups(const GemmArguments& arguments, const Tensor& padded_lengths, const CallContext& context);

}  // namespace gemmsmith::ops
