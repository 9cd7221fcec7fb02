// Checks the options that mlp and moe share: the activation, the order of the first weight's rows, and the biases.
#pragma once

#include <optional>
#include <string_view>

#include "core/problems/gate.h"
#include "ops/args/argument.h"

namespace gemmsmith::ops {

struct GateArguments {
    GateKind kind = GateKind::kSwiglu;
    std::optional<double> clamp;
    std::optional<double> alpha;  // without these two, the kind's defaults apply
    std::optional<double> beta;
    bool alternating_rows = false;
    std::optional<Tensor> gate_up_bias;
    std::optional<Tensor> down_bias;
};

// Refuses a name that is none of kGateKinds.
GateKind gate_kind_named(const char* call, std::string_view name);

// The limit of gate and up, which is infinite if there is none.
float checked_clamp(const char* call, std::optional<double> activation_clamp);

GateFunction checked_gate_function(const char* call, const GateArguments& arguments);

// The weights are matrices, or stacks of them, whose shapes have been checked.
LayerGate checked_gate(const GateArguments& arguments, const GateFunction& function, const Argument& w_gate_up,
                       const Argument& w_down, const Outputs& outputs);

}  // namespace gemmsmith::ops
