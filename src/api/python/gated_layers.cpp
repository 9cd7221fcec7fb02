// mlp and moe.
#include <string>

#include "api/python/export.h"
#include "api/python/framework.h"
#include "api/python/tensor.h"
#include "ops/gemm/mlp.h"
#include "ops/moe/moe.h"

namespace gemmsmith::python {
namespace {

ops::GateArguments to_gate(const char* call, const std::string& activation, const Optional<double>& clamp,
                           const Optional<double>& alpha, const Optional<double>& beta, bool alternating_rows,
                           const OptionalTensor& gate_up_bias, const OptionalTensor& down_bias) {
    return {.kind = ops::gate_kind_named(call, activation),
            .clamp = to_optional(clamp),
            .alpha = to_optional(alpha),
            .beta = to_optional(beta),
            .alternating_rows = alternating_rows,
            .gate_up_bias = to_tensor(gate_up_bias, call, "gate_up_bias"),
            .down_bias = to_tensor(down_bias, call, "down_bias")};
}

void mlp(DLTensor* x, DLTensor* gate_up, DLTensor* gate_up_scales, DLTensor* down, DLTensor* down_scales, DLTensor* out,
         const OptionalTensor& residual, bool constant_weights, const std::string& activation,
         const Optional<double>& clamp, const Optional<double>& alpha, const Optional<double>& beta,
         bool alternating_rows, const OptionalTensor& gate_up_bias, const OptionalTensor& down_bias) {
    const char* call = ops::kMlpName;
    const ops::MlpArguments arguments{
        .x = to_tensor(x, call, "x"),
        .w_gate_up = to_tensor(gate_up, call, "w_gate_up"),
        .w_gate_up_scales = to_tensor(gate_up_scales, call, "w_gate_up's scales"),
        .w_down = to_tensor(down, call, "w_down"),
        .w_down_scales = to_tensor(down_scales, call, "w_down's scales"),
        .out = to_tensor(out, call, "out"),
        .residual = to_tensor(residual, call, "residual"),
        .gate = to_gate(call, activation, clamp, alpha, beta, alternating_rows, gate_up_bias, down_bias),
        .constant_weights = constant_weights};
    ops::mlp(arguments, Framework(arguments.x.device).context());
}

void moe(const std::string& name, DLTensor* out, DLTensor* x, const OptionalTensor& x_scales, DLTensor* gate_up,
         const OptionalTensor& gate_up_scales, DLTensor* down, const OptionalTensor& down_scales, DLTensor* topk_idx,
         DLTensor* topk_weights, const OptionalTensor& expert_map, const OptionalTensor& counts,
         std::int64_t scale_block, std::int64_t expected_m, bool ue8m0, bool interleaved, bool shuffled_scales,
         const std::string& activation, const Optional<double>& clamp, const Optional<double>& alpha,
         const Optional<double>& beta, bool alternating_rows, const OptionalTensor& gate_up_bias,
         const OptionalTensor& down_bias) {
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
        .gate = to_gate(call, activation, clamp, alpha, beta, alternating_rows, gate_up_bias, down_bias),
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

GEMMSMITH_EXPORT(mlp, mlp)
GEMMSMITH_EXPORT(moe, moe)
GEMMSMITH_EXPORT(moe_combine, combine)

}  // namespace gemmsmith::python
