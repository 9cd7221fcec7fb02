#pragma once

#include "core/problems/gemm.h"
#include "kernels/generic/moe/params.h"

namespace gemmsmith::cpu {

// Computes the GEMM before it returns, and reads operands of every format in place. An element's bits depend only on
// its own row of `a` and row of `b`: not on M, N, the grouping of rows or the number of threads.
void run_gemm(const GemmProblem& problem);

// A gated GEMM, whose groups are Grouping::kRowEnds, gives the same bits as these two in turn. The first ignores the
// gate, so its d is [m, n], and it is not counted in counters.cpu_calls. The second only describes the step that
// turns that d, in BF16, into the gated one. It takes the first `*rows` rows, and may run on any device.
void compute_ungated(const GemmProblem& problem);
SwigluStep swiglu_step_of(const GemmProblem& gated, const Matrix& gate_and_up, const int* rows);

}  // namespace gemmsmith::cpu
