#pragma once

#include "core/problems/prenorm.h"

namespace gemmsmith::cpu {

void run_prenorm(const PrenormProblem& problem);

}  // namespace gemmsmith::cpu
