// Lays out an expert layer's workspace, and runs its steps and its two grouped GEMMs in order.
#pragma once

#include "core/call_context.h"
#include "core/problems/gate.h"
#include "kernels/generic/moe/params.h"

namespace gemmsmith::dispatch {

// It has been checked, and has at least one slot and one expert.
struct MoeProblem {
    const char* call = "";
    Device device;
    Routing routing;  // without its buffers in the workspace
    Activations x;    // h is quantised with the same rounding, and unless w_down is FP4, block size
    Operand w_gate_up;
    Operand w_down;
    TypedView out;
    int intermediate = 0;
    int expected_rows = 0;
    LayerGate gate;
    bool interleaved = false;  // as in Swiglu. Only for a function with an up, and not with alternating rows
};

void run(const MoeProblem& problem, const CallContext& context);

}  // namespace gemmsmith::dispatch
