// Runs products in cuBLASLt, on any GPU that it knows.
#pragma once

#include <cstdint>

#include "core/call_context.h"
#include "core/problems/gemm.h"
#include "core/problems/nvfp4.h"

namespace gemmsmith::engine {

// Whether an operand is contiguous along K or along its rows, in lines that do not overlap.
bool cublaslt_can_address(const Matrix& operand, std::int64_t rows, std::int64_t k);

// The problem is as ops::run_in_cublaslt takes it, and cuBLASLt can address its operands.
void run_in_cublaslt(const GemmProblem& problem, const CallContext& context);

// Throws Error on a GPU that has no FP4 tensor cores.
void run_in_cublaslt(const Nvfp4Problem& problem, const CallContext& context);

}  // namespace gemmsmith::engine
