#include "gemmsmith/moe.h"

#include "api/c/convert.h"
#include "api/c/status.h"
#include "ops/moe/moe.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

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
            .activation_clamp = to_optional(given.activation_clamp)};
        ops::moe(arguments, to_context(call, context));
    });
}
