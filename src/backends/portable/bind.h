#pragma once

#include "backends/portable/plan.h"

namespace gemmsmith::portable {

// Joins a plan with a problem's addresses, which gives each of the plan's launches its parameters.
void bind(const GemmPlan& plan, const GemmProblem& problem, launch::Binding& binding);

}  // namespace gemmsmith::portable
