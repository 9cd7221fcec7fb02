// Runs GEMMs on the CPU or a GPU.
#pragma once

#include <cstdint>
#include <span>

#include "core/call_context.h"
#include "core/problems/gemm.h"

namespace gemmsmith::dispatch {

// On a GPU it plans the GEMM, finds or compiles the kernels and queues them on the caller's stream. It also makes the
// checks that GEMMSMITH_CHECK asks for. For groups along K, `ks_cpu` is the caller's host copy of the lengths, if any.
void run(const GemmProblem& problem, const CallContext& context, std::span<const std::int64_t> ks_cpu = {});

// For a GEMM that has a fusion: whether its GPU has a kernel for it, which also beats leaving that work to a small
// kernel. Only then may it be run there, under the same launch::PinnedSettings. False on the CPU. A null address stands
// for any aligned one.
bool fuses(const GemmProblem& problem, const CallContext& context);

}  // namespace gemmsmith::dispatch
