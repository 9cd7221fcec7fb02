#pragma once

#include <cstdint>
#include <span>

#include "core/problems/gemm.h"

namespace gemmsmith::dispatch {

// Refuses the first entry of a grouped GEMM's layout that a backend would have to clamp, or that disagrees with
// `ks_cpu`. The layout is in host memory. `ks_cpu` is empty, or has a length for each group along K.
void require_valid_layout(const GemmProblem& problem, std::span<const std::int64_t> ks_cpu);

}  // namespace gemmsmith::dispatch
