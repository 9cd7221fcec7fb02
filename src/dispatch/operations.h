// Runs the operations other than GEMMs and the indexer, each on the backend of its device.
#pragma once

#include "core/call_context.h"
#include "core/problems/prenorm.h"
#include "kernels/generic/cast/params.h"
#include "kernels/generic/moe/params.h"
#include "kernels/generic/moe_training/params.h"
#include "kernels/generic/quantize/params.h"
#include "kernels/generic/scales/params.h"

namespace gemmsmith::dispatch {

// `Step` is one of these, and has elements to write. `call` names the public function in errors.
//   quantize/params.h      Quantization, Dequantization, TailClearing
//   cast/params.h          Fp8Cast, StochasticRounding
//   scales/params.h        ScaleConversion, GroupPacking
//   moe/params.h           Gather, ScaleSpreading, GatingStep, Combination
//   moe_training/params.h  SlotSorting, SlotQuantization, SwigluBackward
template <typename Step>
void run_step(const char* call, Device device, const Step& step, const CallContext& context);

void run(const PrenormProblem& problem, const CallContext& context);

// Whether an operand is contiguous along K or along its rows, and no two of its elements overlap.
bool cublaslt_can_address(const Matrix& operand, std::int64_t rows, std::int64_t k);

// Runs a GEMM in cuBLASLt: one without scales whose operands it can address, or one in NVFP4. For CPU tensors the CPU
// backend stands in.
void run_in_cublaslt(const GemmProblem& problem, const CallContext& context);

}  // namespace gemmsmith::dispatch
