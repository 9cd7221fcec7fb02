// Lays out a dense MLP's workspace, and runs its steps and its two GEMMs in order.
#pragma once

#include <cstdint>

#include "core/call_context.h"
#include "core/problems/gate.h"

namespace gemmsmith::dispatch {

// It has been checked, and every size is positive. x and h are quantised to their weights' input_format().
struct MlpProblem {
    const char* call = "";
    Device device;
    std::int64_t rows = 0;
    std::int64_t hidden = 0;
    std::int64_t intermediate = 0;
    std::int64_t out_columns = 0;
    Matrix x;                       // [rows, hidden]: BF16, FP16 or FP32, with any strides
    Operand w_gate_up;              // [gate.first_width(intermediate), hidden], quantised
    Operand w_down;                 // [out_columns, intermediate], quantised
    LayerGate gate;                 // its biases are added by the GEMMs, before their results are rounded
    Matrix residual;                // as Epilogue::c
    Matrix out;                     // as GemmProblem::d
    bool constant_weights = false;  // no earlier kernel still writes either weight or its scales
};

void run(const MlpProblem& problem, const CallContext& context);

}  // namespace gemmsmith::dispatch
