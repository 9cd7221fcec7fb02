// What a dense MLP and an expert layer do besides their two products:
//
//     w_down * function(w_gate_up * x + gate_up_bias) + down_bias
#pragma once

#include <cstdint>

#include "core/problems/gemm.h"

namespace gemmsmith {

struct LayerGate {
    GateFunction function;
    bool alternating_rows =
        false;  // w_gate_up's even rows are gate and its odd rows up. Scales follow the stored order
    // Each is absent, or has a row for each expert with a value for each row of its weight: BF16, FP16 or FP32.
    Matrix gate_up_bias;
    Matrix down_bias;

    // The rows of w_gate_up.
    [[nodiscard]] std::int64_t first_width(std::int64_t intermediate) const { return function.inputs() * intermediate; }

    // Whether a Swiglu describes all that comes between the two GEMMs.
    [[nodiscard]] bool fits_epilogue() const {
        return function.has_up() && !alternating_rows && gate_up_bias.data == nullptr;
    }
};

}  // namespace gemmsmith
