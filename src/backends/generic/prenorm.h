#pragma once

#include "core/call_context.h"
#include "core/problems/prenorm.h"

namespace gemmsmith::engine {

// Queues one kernel, and needs no scratch.
void run_prenorm(const PrenormProblem& problem, const CallContext& context);

}  // namespace gemmsmith::engine
