// What GEMMSMITH_CHECK does around a product.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "core/call_context.h"
#include "core/problems/gemm.h"
#include "ops/settings.h"

namespace gemmsmith::ops {

using Backend = std::function<void(const GemmProblem&, const CallContext&)>;

// Refuses a bad layout before `backend` runs. At CheckLevel::kResults it then waits for the result, and throws Error
// if a sampled row is wrong. While the stream is being captured nothing can be read, so nothing is checked.
void run_checked(const GemmProblem& problem, const CallContext& context, std::span<const std::int64_t> ks_cpu,
                 CheckLevel level, const Backend& backend);

}  // namespace gemmsmith::ops
