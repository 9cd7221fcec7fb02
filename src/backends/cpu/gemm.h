#pragma once

#include "core/problems/gemm.h"

namespace gemmsmith::cpu {

// Computes the GEMM before it returns, and reads operands of every format in place. An element's bits depend only on
// its own row of `a` and row of `b`: not on M, N, the grouping of rows or the number of threads.
void run_gemm(const GemmProblem& problem);

// The same without the gate, if there is one, so d is [m, n]. It is not counted in counters.cpu_calls.
void compute_ungated(const GemmProblem& problem);

}  // namespace gemmsmith::cpu
