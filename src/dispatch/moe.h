// Lays out an expert layer's scratch, and runs its steps and its two grouped products in order.
#pragma once

#include "core/call_context.h"
#include "core/problems/gemm.h"
#include "kernels/generic/moe/params.h"

namespace gemmsmith::ops {

// It has been checked, and has at least one slot and one expert.
struct MoeProblem {
    const char* call = "";
    Device device;
    Routing routing;  // without its scratch
    Activations x;    // whose block and rounding serve h too
    Operand w_gate_up;
    Operand w_down;
    MatrixView out;
    int intermediate = 0;
    int expected_rows = 0;
    float clamp = 0;
    bool interleaved = false;
};

MatrixView view_of(const Matrix& matrix);

void run(const MoeProblem& problem, const CallContext& context);
void run(const char* call, Device device, const Combination& combination, const CallContext& context);

}  // namespace gemmsmith::ops
