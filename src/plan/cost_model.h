#pragma once

#include "plan/plan.h"

namespace gemmsmith::plan {

double estimate_us(const Plan& plan, const Gpu& gpu);

}  // namespace gemmsmith::plan
