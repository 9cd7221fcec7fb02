#pragma once

#include "core/problems/gemm.h"

namespace gemmsmith::cpu {

// Computes the product before it returns. Operands may be of any floating-point type, with or without scales.
// An element's bits depend only on its own row of `a` and row of `b`: not on M, N, the grouping of rows or the
// number of threads.
void run_gemm(const GemmProblem& problem);

// The same for the library's own use, which the counters leave out.
void compute(const GemmProblem& problem);

}  // namespace gemmsmith::cpu
