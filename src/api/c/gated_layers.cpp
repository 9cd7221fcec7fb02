// The entry points of mlp.h and moe.h.
#include "api/c/convert.h"
#include "api/c/status.h"
#include "gemmsmith/moe.h"
#include "ops/gemm/mlp.h"
#include "ops/moe/moe.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

namespace {

template <typename Options>
ops::GateArguments to_gate(const char* call, const Options& options) {
    // In the order of the constants, whose values never change.
    constexpr std::array kKnown = {GateKind::kSwiglu, GateKind::kGeglu, GateKind::kGegluTanh, GateKind::kSitu,
                                   GateKind::kRelu2};
    return {.kind = kKnown[ops::checked_int(call, "activation", options.activation, GEMMSMITH_GATE_SWIGLU,
                                            GEMMSMITH_GATE_RELU2, " Use a constant such as GEMMSMITH_GATE_GEGLU.")],
            .clamp = to_optional(options.activation_clamp),
            .alpha = to_optional(options.activation_alpha),
            .beta = to_optional(options.activation_beta),
            .alternating_rows = options.alternating_rows != 0,
            .gate_up_bias = to_optional_tensor(call, "gate_up_bias", options.gate_up_bias),
            .down_bias = to_optional_tensor(call, "down_bias", options.down_bias)};
}

}  // namespace

gemmsmith_status gemmsmith_mlp(const gemmsmith_tensor* x, const gemmsmith_tensor* w_gate_up,
                               const gemmsmith_tensor* w_gate_up_scales, const gemmsmith_tensor* w_down,
                               const gemmsmith_tensor* w_down_scales, const gemmsmith_tensor* out,
                               const gemmsmith_mlp_options* options, const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = ops::kMlpName;
        const gemmsmith_mlp_options given = read_tagged(call, "options", options);
        const ops::MlpArguments arguments{.x = to_tensor(call, "x", x),
                                          .w_gate_up = to_tensor(call, "w_gate_up", w_gate_up),
                                          .w_gate_up_scales = to_tensor(call, "w_gate_up_scales", w_gate_up_scales),
                                          .w_down = to_tensor(call, "w_down", w_down),
                                          .w_down_scales = to_tensor(call, "w_down_scales", w_down_scales),
                                          .out = to_tensor(call, "out", out),
                                          .residual = to_optional_tensor(call, "residual", given.residual),
                                          .gate = to_gate(call, given),
                                          .constant_weights = given.constant_weights != 0};
        ops::mlp(arguments, to_context(call, context));
    });
}

gemmsmith_status gemmsmith_moe(const gemmsmith_tensor* x, const gemmsmith_tensor* w_gate_up,
                               const gemmsmith_tensor* w_down, const gemmsmith_tensor* topk_idx,
                               const gemmsmith_tensor* topk_weights, const gemmsmith_tensor* out,
                               const gemmsmith_moe_options* options, const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = ops::kMoeName;
        const gemmsmith_moe_options given = read_tagged(call, "options", options);
        const ops::MoeArguments arguments{
            .x = {to_tensor(call, "x", x), to_optional_tensor(call, "x_scales", given.x_scales)},
            .w_gate_up = {to_tensor(call, "w_gate_up", w_gate_up),
                          to_optional_tensor(call, "w_gate_up_scales", given.w_gate_up_scales)},
            .w_down = {to_tensor(call, "w_down", w_down),
                       to_optional_tensor(call, "w_down_scales", given.w_down_scales)},
            .topk_idx = to_tensor(call, "topk_idx", topk_idx),
            .topk_weights = to_tensor(call, "topk_weights", topk_weights),
            .out = to_tensor(call, "out", out),
            .expert_map = to_optional_tensor(call, "expert_map", given.expert_map),
            .gate = to_gate(call, given)};
        ops::moe(arguments, to_context(call, context));
    });
}
