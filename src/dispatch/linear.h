// Runs a GEMM that has a prologue, on any device.
#pragma once

#include "core/call_context.h"
#include "core/problems/gemm.h"

namespace gemmsmith::dispatch {

// Whether a GEMM with this weight is fastest when the scales of MXFP8 input are packed words, like its own.
constexpr bool wants_packed_input(const OperandFormat& weight) {
    return weight.has_packed_scales() && weight.has_row_scales() && weight.has_mx_blocks() && !weight.is_prepacked();
}

// What a layer quantises its input to, for a weight of this format. FP8 in blocks of 32 along K gets blocks of 1 x 32,
// whose scales are powers of two, as MXFP8's are. No GEMM kernel does that in its prologue.
constexpr OperandFormat input_format(const OperandFormat& weight) {
    if (!weight.is_fp8() || !weight.has_mx_blocks()) {
        return kFp8Rows;
    }
    return {.scale = wants_packed_input(weight) ? ScaleType::kUE8M0 : ScaleType::kFP32, .block_k = kMxScaleBlock};
}

// In one kernel where that is faster, and else with a workspace. Only the latter lets d overlap the prologue's source.
void run_linear(const GemmProblem& problem, bool overwrites_source, const CallContext& context);

// As two kernels: a small one does the prologue's work and writes `a`, which the GEMM then reads.
void run_prologue_apart(GemmProblem problem, const Operand& a, const CallContext& context);

}  // namespace gemmsmith::dispatch
