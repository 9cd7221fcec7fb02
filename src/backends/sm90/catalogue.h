// The finite set of kernels that plans are made of.
#pragma once

#include <vector>

#include "backends/sm90/source.h"

namespace gemmsmith::plan {

// The tilings that exist for a variant, which is a kernel's configuration but for its tiling.
std::vector<Tiling> tilings_for(const GemmConfig& variant);

// What inference needs: E4M3 or BF16 operands along K with BF16 output, dense, batched or in groups of rows, and the
// indexer's usual forms. `warmup` compiles these, and the prenorm and scale kernels.
std::vector<Kernel> serving_catalogue();

std::vector<Kernel> whole_catalogue();

// Those two are Hopper's. This is the portable backend's.
std::vector<Kernel> portable_catalogue(bool serving_only);

}  // namespace gemmsmith::plan
