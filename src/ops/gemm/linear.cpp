#include "ops/gemm/linear.h"

#include <algorithm>
#include <optional>

#include "dispatch/linear.h"
#include "dispatch/run.h"
#include "ops/args/dense_layer.h"
#include "ops/args/overlap.h"
#include "ops/args/weight_format.h"
#include "ops/gemm/describe.h"

namespace gemmsmith::ops {

Activation activation_named(std::string_view name) {
    const auto* found = std::ranges::find(kActivations, name, [](Activation known) { return name_of(known); });
    if (found == std::end(kActivations)) {
        refuse(kLinearName, "activation is '", printable(name),
               "', but must be 'gelu', 'gelu_tanh', 'silu', 'relu' or 'relu2'. Leave it out for none.");
    }
    return *found;
}

void linear(const LinearArguments& arguments, const CallContext& context) {
    const Argument x(kLinearName, "x", arguments.x);
    const Argument out(kLinearName, "out", arguments.out);
    const Tensor x_rows = as_matrix(x);
    const Tensor out_rows = as_matrix(out);
    x.require_dtype(kFloatTypes);
    const Argument weight = checked_weight({kLinearName, "weight", arguments.weight}, x);
    require_out_fits(out, x, weight);
    const Argument d(kLinearName, "out", out_rows);
    require_output_within_limit(d);
    std::optional<GemmProblem> problem =
        describe_output(d, {.bias = arguments.bias, .constant_weights = arguments.constant_weights}, weight.columns());
    const Operand b = weight_operand(weight, arguments.weight_scales, d);
    const Matrix residual = checked_residual(arguments.residual, out, d);
    if (!problem) {
        return;
    }
    problem->epilogue.activation = arguments.activation;
    problem->epilogue.c = residual;
    if (problem->k == 0) {
        dispatch::run(*problem, context);
        return;
    }
    require_weight_shows_block(weight, arguments.weight_scales, b, context);
    problem->b = b;
    problem->a.format = dispatch::input_format(b.format);
    problem->prologue = {.source = Argument(kLinearName, "x", x_rows).matrix()};
    dispatch::run_linear(*problem, overlap(x_rows, out_rows), context);
}

}  // namespace gemmsmith::ops
