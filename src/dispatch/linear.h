// Runs a GEMM that has a prologue, on any device.
#pragma once

#include "core/call_context.h"
#include "core/problems/gemm.h"

namespace gemmsmith::dispatch {

// In one kernel where that is faster, and else with a workspace. Only the latter lets d overlap the prologue's source.
void run_linear(const GemmProblem& problem, bool overwrites_source, const CallContext& context);

// As two kernels: a small one does the prologue's work and writes `a`, which the GEMM then reads.
void run_prologue_apart(GemmProblem problem, const Operand& a, const CallContext& context);

}  // namespace gemmsmith::dispatch
