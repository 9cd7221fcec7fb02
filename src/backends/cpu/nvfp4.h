#pragma once

#include "core/problems/nvfp4.h"

namespace gemmsmith::cpu {

void run_nvfp4_gemm(const Nvfp4Problem& problem);

}  // namespace gemmsmith::cpu
