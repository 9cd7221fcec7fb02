#pragma once

#include <cstdint>
#include <span>

#include "core/call_context.h"
#include "core/problems/gemm.h"

namespace gemmsmith::ops {

// Hands the problem to the backend of its device, with the checks that GEMMSMITH_CHECK asks for.
// It may have any FP4, and any scales may be UE8M0 words or bytes. What the backend does not take is converted first.
// For groups along K, `ks_cpu` is the caller's host copy of the lengths, if there is one, and `k_group_words` is the
// size along K of packed scales.
void run(const GemmProblem& problem, const CallContext& context, std::span<const std::int64_t> ks_cpu = {},
         std::int64_t k_group_words = 0);

}  // namespace gemmsmith::ops
