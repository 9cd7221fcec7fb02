// The finite set of Hopper GEMM kernels that plans are made of.
#pragma once

#include <vector>

#include "kernels/sm90/gemm/config.h"

namespace gemmsmith::sm90 {

// The tilings that exist for a variant, which is a canonical config whose own tiling is ignored.
std::vector<Tiling> tilings_for(const GemmConfig& variant);

// For serving: E4M3 or BF16 operands, or FP4 weights, K-major, with BF16 output; dense, batched or in groups of rows.
std::vector<GemmConfig> gemm_kernels(bool serving_only);

}  // namespace gemmsmith::sm90
