#include "ops/gemm/mlp.h"

#include <algorithm>

#include "dispatch/mlp.h"
#include "ops/args/dense_layer.h"
#include "ops/args/weight_format.h"

namespace gemmsmith::ops {
namespace {

// The second weight, with FP4 counted in values.
Argument checked_down(const Argument& given, const Argument& gate_up, const GateFunction& function) {
    require_quantised_matrix(given, gate_up);
    const Argument down = paired_along_k(given);
    if (down.columns() == 0 || gate_up.columns() == 0 || gate_up.rows() != function.inputs() * down.columns()) {
        const bool is_transposed = !holds_fp4(down) && gate_up.rows() == function.inputs() * down.rows() &&
                                   down.has_elements() && gate_up.has_elements();
        refuse(kMlpName, "w_gate_up is ", sizes_of(gate_up), " and w_down is ", sizes_of(down), ", but for '",
               name_of(function.kind), "' they must be ", function.has_up() ? "[2I, H]" : "[I, H]",
               " and [N, I], with H and I positive. ",
               is_transposed       ? "w_down looks transposed: pass w_down.t() and scales.t()."
               : function.has_up() ? "Pass the gate's rows and the up rows together."
                                   : "Pass the same layer's weights.");
    }
    return down;
}

}  // namespace

void mlp(const MlpArguments& arguments, const CallContext& context) {
    const Argument x(kMlpName, "x", arguments.x);
    const Argument out(kMlpName, "out", arguments.out);
    const Tensor x_rows = as_matrix(x);
    const Tensor out_rows = as_matrix(out);
    x.require_dtype(kFloatTypes);
    const GateFunction function = checked_gate_function(kMlpName, arguments.gate);
    const Argument gate_up = checked_weight({kMlpName, "w_gate_up", arguments.w_gate_up}, x);
    const Argument down = checked_down({kMlpName, "w_down", arguments.w_down}, gate_up, function);
    require_out_fits(out, x, down);
    const Argument d(kMlpName, "out", out_rows);
    if (const std::int64_t most = kMaxOutputElements / std::max({gate_up.rows(), gate_up.columns(), down.rows()});
        d.rows() > most) {
        refuse(kMlpName, "x has shape ", x.shape(), ", but this layer takes at most ", most,
               " rows. Pass fewer at a time.");
    }
    if (d.has_elements()) {
        d.require_contiguous_rows();
    }
    Outputs outputs;
    const Matrix target = outputs.add(d);
    const std::optional<Tensor> gate_up_scales = arguments.w_gate_up_scales;
    const std::optional<Tensor> down_scales = arguments.w_down_scales;
    const dispatch::MlpProblem problem{.call = kMlpName,
                                       .device = x.tensor().device,
                                       .rows = d.rows(),
                                       .hidden = gate_up.columns(),
                                       .intermediate = down.columns(),
                                       .out_columns = down.rows(),
                                       .x = outputs.input({kMlpName, "x", x_rows}),
                                       .w_gate_up = weight_operand(gate_up, gate_up_scales, outputs),
                                       .w_down = weight_operand(down, down_scales, outputs),
                                       .gate = checked_gate(arguments.gate, function, gate_up, down, outputs),
                                       .residual = checked_residual(arguments.residual, out, d),
                                       .out = target,
                                       .constant_weights = arguments.constant_weights};
    if (d.has_elements()) {
        require_weight_shows_block(gate_up, gate_up_scales, problem.w_gate_up, context);
        require_weight_shows_block(down, down_scales, problem.w_down, context);
        dispatch::run(problem, context);
    }
}

}  // namespace gemmsmith::ops
