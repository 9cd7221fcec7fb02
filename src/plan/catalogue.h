// The finite set of kernels that plans are made of.
#pragma once

#include <vector>

#include "plan/kernel.h"
#include "plan/request.h"

namespace gemmsmith::plan {

// The tilings that exist for the request's types and way of storing.
std::vector<Tiling> tilings_for(const Request& request);

// What inference needs, and `warmup` compiles: E4M3 operands and BF16 output.
std::vector<Kernel> serving_catalogue();

std::vector<Kernel> whole_catalogue();

}  // namespace gemmsmith::plan
