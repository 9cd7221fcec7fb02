// A dense gated MLP with quantised weights.
#pragma once

#include <optional>

#include "core/call_context.h"
#include "core/tensor.h"
#include "ops/args/gate.h"

namespace gemmsmith::ops {

inline constexpr const char* kMlpName = "mlp";

struct MlpArguments {
    Tensor x;          // [..., H], whose leading dimensions can be read as one
    Tensor w_gate_up;  // [2I, H], or [I, H] for a function with no up
    Tensor w_gate_up_scales;
    Tensor w_down;  // [N, I]
    Tensor w_down_scales;
    Tensor out;                      // [..., N]
    std::optional<Tensor> residual;  // like out, or out itself
    GateArguments gate;
    bool constant_weights = false;
};

// Checks the arguments, then runs on their device. Bad arguments throw Error before any write.
void mlp(const MlpArguments& arguments, const CallContext& context);

}  // namespace gemmsmith::ops
