#pragma once

#include "backends/sm90/plan.h"

namespace gemmsmith::sm90 {

// Joins a plan with a problem's addresses, which gives each of the plan's launches its parameters.
void bind(const GemmPlan& plan, const GemmProblem& problem, launch::Binding& binding);

}  // namespace gemmsmith::sm90
