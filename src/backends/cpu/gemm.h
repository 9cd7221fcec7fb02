#pragma once

#include "core/problems/gemm.h"

namespace gemmsmith::cpu {

// Computes the GEMM before it returns, and reads operands of every format in place. An element's bits depend only on
// its own row of `a` and row of `b`: not on M, N, the grouping of rows or the number of threads.
void compute(const GemmProblem& problem);

// The same, and it adds to counters.cpu_calls.
void run_gemm(const GemmProblem& problem);

// Like compute(), but it stops before any gating: d is [m, n], and gets gate and up in the order of b's rows.
void compute_ungated(const GemmProblem& problem);

}  // namespace gemmsmith::cpu
