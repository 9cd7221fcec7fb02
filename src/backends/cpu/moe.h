// The steps of an expert layer around its products.
#pragma once

#include "kernels/generic/moe/params.h"

namespace gemmsmith::cpu {

void run_moe_step(const Gather& step);
void run_moe_step(const ScaleSpreading& step);
void run_moe_step(const Activation& step);
void run_moe_step(const Combination& step);

}  // namespace gemmsmith::cpu
