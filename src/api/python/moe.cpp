#include "ops/moe/moe.h"

#include <string>

#include "api/python/export.h"
#include "api/python/framework.h"
#include "api/python/tensor.h"

namespace gemmsmith::python {
namespace {

void moe(const std::string& name, DLTensor* out, DLTensor* x, const OptionalTensor& x_scales, DLTensor* gate_up,
         const OptionalTensor& gate_up_scales, DLTensor* down, const OptionalTensor& down_scales, DLTensor* topk_idx,
         DLTensor* topk_weights, const OptionalTensor& expert_map, const OptionalTensor& counts,
         const Optional<double>& clamp, std::int64_t scale_block, std::int64_t expected_m, bool ue8m0, bool interleaved,
         bool shuffled_scales) {
    const char* call = name.c_str();
    const ops::MoeArguments arguments{
        .call = call,
        .x = {to_tensor(x, call, "x"), to_tensor(x_scales, call, "x's scales")},
        .w_gate_up = {to_tensor(gate_up, call, "w_gate_up"), to_tensor(gate_up_scales, call, "w_gate_up's scales")},
        .w_down = {to_tensor(down, call, "w_down"), to_tensor(down_scales, call, "w_down's scales")},
        .topk_idx = to_tensor(topk_idx, call, "topk_idx"),
        .topk_weights = to_tensor(topk_weights, call, "topk_weights"),
        .out = to_tensor(out, call, "out"),
        .expert_map = to_tensor(expert_map, call, "expert_map"),
        .counts = to_tensor(counts, call, "counts"),
        .activation_clamp = to_optional(clamp),
        .scale_block = scale_block,
        .expected_m = expected_m,
        .ue8m0 = ue8m0,
        .interleaved = interleaved,
        .shuffled_scales = shuffled_scales,
    };
    ops::moe(arguments, Framework(arguments.out.device).context());
}

void combine(DLTensor* out, DLTensor* rows, DLTensor* positions) {
    const char* call = ops::kMoeName;
    const Tensor target = to_tensor(out, call, "out");
    ops::moe_combine(target, to_tensor(rows, call, "rows"), to_tensor(positions, call, "positions"),
                     Framework(target.device).context());
}

}  // namespace

GEMMSMITH_EXPORT(moe, moe)
GEMMSMITH_EXPORT(moe_combine, combine)

}  // namespace gemmsmith::python
