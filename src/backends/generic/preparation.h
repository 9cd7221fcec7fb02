// The launches that come before a product's own kernel, and their scratch memory.
#pragma once

#include "backends/portable/plan.h"
#include "backends/sm90/plan.h"

namespace gemmsmith::plan {

void add_preparation(Plan& plan, const Gpu& gpu);
void add_preparation(PortablePlan& plan, const Gpu& gpu);

}  // namespace gemmsmith::plan
