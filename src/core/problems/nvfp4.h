// NVFP4: E2M1 values, with an unsigned E4M3 scale for each 16 along K. Only dispatch::run_in_cublaslt takes it.
//
// An operand's values are contiguous [rows, k / 2] bytes, with the even element in the low nibble, and K is a multiple
// of 32. Its scales are contiguous too, padded to whole tiles that follow each other along K first.
#pragma once

#include "kernels/common/format.h"

namespace gemmsmith {

constexpr OperandFormat kNvfp4{.element = DType::kE2M1, .scale = ScaleType::kE4M3, .block_k = 16};

// The size of a tile of scales.
constexpr int kNvfp4TileRows = 128;
constexpr int kNvfp4TileBlocks = 4;

}  // namespace gemmsmith
