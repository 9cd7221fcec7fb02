#pragma once

#include "core/prenorm_problem.h"

namespace gemmsmith::cpu {

void run_prenorm(const PrenormProblem& problem);

}  // namespace gemmsmith::cpu
