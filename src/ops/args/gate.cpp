#include "ops/args/gate.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace gemmsmith::ops {
namespace {

// Those of Kimi K3, which introduced it.
constexpr double kSituAlpha = 4;
constexpr double kSituBeta = 25;

// SiTU divides by it.
void require_divisor(const char* call, const char* name, float value, const char* fix) {
    if (value < 0 || !std::isnormal(value) || !std::isnormal(1 / value)) {
        refuse(call, name, " is ", value, ", but 'situ' needs it positive, from 2^-126 to 2^126. ", fix);
    }
}

Matrix checked_bias(const char* name, const std::optional<Tensor>& given, const Argument& weight,
                    const Outputs& outputs) {
    if (!given) {
        return {};
    }
    const Argument bias(weight.call(), name, *given);
    const int rank = weight.rank() - 1;
    bias.require(rank, rank == 1 ? "[the weight's rows]" : "[E, the weight's rows]", kFloatTypes, weight);
    bias.require_shape({weight.shape().values.first(rank)}, weight, "Pass one value for each of its rows.");
    return outputs.input(bias);
}

}  // namespace

GateKind gate_kind_named(const char* call, std::string_view name) {
    const auto* found = std::ranges::find(kGateKinds, name, [](GateKind known) { return name_of(known); });
    if (found == std::end(kGateKinds)) {
        refuse(call, "activation is '", printable(name),
               "', but must be 'swiglu', 'geglu', 'geglu_tanh', 'situ' or 'relu2'. Leave it out for 'swiglu'.");
    }
    return *found;
}

float checked_clamp(const char* call, std::optional<double> activation_clamp) {
    constexpr float kNone = std::numeric_limits<float>::infinity();
    const double clamp = activation_clamp.value_or(kNone);
    if (!(clamp >= 0)) {
        refuse(call, "activation_clamp is ", clamp, ", but must be at least 0. Leave it out for no clamp.");
    }
    return clamp > std::numeric_limits<float>::max() ? kNone : static_cast<float>(clamp);
}

GateFunction checked_gate_function(const char* call, const GateArguments& arguments) {
    const GateKind kind = arguments.kind;
    const bool is_situ = kind == GateKind::kSitu;
    if ((arguments.alpha || arguments.beta) && !is_situ && kind != GateKind::kSwiglu) {
        refuse(call, arguments.alpha ? "activation_alpha is " : "activation_beta is ",
               arguments.alpha.value_or(arguments.beta.value_or(0)), ", but '", name_of(kind),
               "' has none. Leave it out.");
    }
    const GateFunction function{
        .clamp = checked_clamp(call, arguments.clamp),
        .alpha = checked_factor(call, "activation_alpha", arguments.alpha.value_or(is_situ ? kSituAlpha : 1)),
        .beta = checked_factor(call, "activation_beta", arguments.beta.value_or(is_situ ? kSituBeta : 0)),
        .kind = kind};
    if (is_situ) {
        require_divisor(call, "activation_alpha", function.alpha, "Pass the bound of the gate.");
    }
    if (is_situ && arguments.beta != 0.0) {
        require_divisor(call, "activation_beta", function.beta, "Pass the bound of up, or 0 for none.");
    }
    if (arguments.alternating_rows && !function.has_up()) {
        refuse(call, "alternating_rows is on, but '", name_of(kind), "' has no up rows. Turn it off.");
    }
    return function;
}

LayerGate checked_gate(const GateArguments& arguments, const GateFunction& function, const Argument& w_gate_up,
                       const Argument& w_down, const Outputs& outputs) {
    return {.function = function,
            .alternating_rows = arguments.alternating_rows,
            .gate_up_bias = checked_bias("gate_up_bias", arguments.gate_up_bias, w_gate_up, outputs),
            .down_bias = checked_bias("down_bias", arguments.down_bias, w_down, outputs)};
}

}  // namespace gemmsmith::ops
