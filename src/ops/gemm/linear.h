// A linear layer: quantises its input, and multiplies it by a quantised weight.
#pragma once

#include <optional>
#include <string_view>

#include "core/call_context.h"
#include "core/tensor.h"
#include "kernels/common/activation.h"

namespace gemmsmith::ops {

inline constexpr const char* kLinearName = "linear";

struct LinearArguments {
    Tensor x;  // [..., K], whose leading dimensions can be read as one
    Tensor weight;
    Tensor weight_scales;
    std::optional<Tensor> bias;
    Tensor out;  // [..., N]
    bool constant_weights = false;
    Activation activation = Activation::kNone;  // applied after the bias
    std::optional<Tensor> residual;             // like out, or out itself; added after the activation
};

// Refuses a name that is none of kActivations.
Activation activation_named(std::string_view name);

// Checks the arguments, quantises x into a workspace, and multiplies. Bad arguments throw Error before any write.
void linear(const LinearArguments& arguments, const CallContext& context);

}  // namespace gemmsmith::ops
