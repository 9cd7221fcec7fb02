#pragma once

#include <cstdint>
#include <span>

#include "core/call_context.h"
#include "core/gemm_problem.h"

namespace gemmsmith::ops {

// Hands the problem to the backend of its device, with the checks that GEMMSMITH_CHECK asks for.
// `ks_cpu` is the caller's host copy of the lengths along K, if there is one.
void run(const GemmProblem& problem, const CallContext& context, std::span<const std::int64_t> ks_cpu = {});

}  // namespace gemmsmith::ops
