// A whole mixture-of-experts layer.
#pragma once

#include <cstdint>
#include <optional>

#include "core/call_context.h"
#include "core/tensor.h"
#include "ops/args/gate.h"

namespace gemmsmith::ops {

inline constexpr const char* kMoeName = "moe";

struct MaybeScaled {
    Tensor values;
    std::optional<Tensor> scales;
};

struct MoeArguments {
    const char* call = kMoeName;  // the public function's name, for messages
    MaybeScaled x;
    MaybeScaled w_gate_up;
    MaybeScaled w_down;
    Tensor topk_idx;
    Tensor topk_weights;
    Tensor out;
    std::optional<Tensor> expert_map;
    std::optional<Tensor> counts;
    GateArguments gate;
    std::int64_t scale_block = 0;  // of the activations; 0 for that of quantised tokens, or else by the weights
    std::int64_t expected_m = 0;   // rows of an expert; only a hint, and 0 for none
    bool ue8m0 = false;
    bool interleaved = false;      // in runs of kInterleavedRun rows
    bool shuffled_scales = false;  // of both weights
};

// These check the arguments, then run on their device. Bad arguments throw Error before any write.

void moe(const MoeArguments& arguments, const CallContext& context);

// The layer's last step alone: out[t] is the sum of rows[positions[t, s]] over s, in order.
void moe_combine(const Tensor& out, const Tensor& rows, const Tensor& positions, const CallContext& context);

}  // namespace gemmsmith::ops
