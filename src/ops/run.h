#pragma once

#include <cstdint>
#include <span>

#include "core/call_context.h"
#include "core/gemm_problem.h"

namespace gemmsmith::ops {

// Hands the problem to the backend of its device, with the checks that GEMMSMITH_CHECK asks for.
// Its scales may also be packed UE8M0 words, of DType::kInt32, which are unpacked first.
// For groups along K, `ks_cpu` is the caller's host copy of the lengths, if there is one, and `k_group_words` is the
// size along K of packed scales.
void run(const GemmProblem& problem, const CallContext& context, std::span<const std::int64_t> ks_cpu = {},
         std::int64_t k_group_words = 0);

}  // namespace gemmsmith::ops
