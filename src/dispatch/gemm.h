#pragma once

#include "core/call_context.h"
#include "core/problems/gemm.h"

namespace gemmsmith::engine {

// Plans the product for its GPU, finds or compiles the kernels and queues them on the caller's stream.
void run_gemm(const GemmProblem& problem, const CallContext& context);

}  // namespace gemmsmith::engine
