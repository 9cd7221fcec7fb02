// Runs GEMMs in cuBLASLt, on any GPU that it supports.
#pragma once

#include <cstdint>

#include "core/call_context.h"
#include "core/problems/gemm.h"

namespace gemmsmith::cublaslt {

// Whether an operand is contiguous along K or along its rows, and no two of its elements overlap.
bool can_address(const Matrix& operand, std::int64_t rows, std::int64_t k);

// The operands have no scales and can_address() holds for both, or they are NVFP4, which throws Error on a GPU that has
// no FP4 tensor cores. The GEMM keeps within the SM limit.
void run(const GemmProblem& problem, const CallContext& context);

}  // namespace gemmsmith::cublaslt
