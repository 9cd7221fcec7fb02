#pragma once

#include "core/nvfp4_problem.h"

namespace gemmsmith::cpu {

void run_nvfp4_gemm(const Nvfp4Problem& problem);

}  // namespace gemmsmith::cpu
