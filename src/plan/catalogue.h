// The finite set of kernels that plans are made of.
#pragma once

#include <vector>

#include "plan/kernel.h"

namespace gemmsmith::plan {

// The tilings that exist for a variant, which is a kernel's configuration but for its tiling.
std::vector<Tiling> tilings_for(const GemmConfig& variant);

// What inference needs, and `warmup` compiles: E4M3 or BF16 operands along K, BF16 output, dense or in groups of rows.
std::vector<Kernel> serving_catalogue();

std::vector<Kernel> whole_catalogue();

}  // namespace gemmsmith::plan
