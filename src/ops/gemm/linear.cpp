#include "ops/gemm/linear.h"

#include <algorithm>
#include <optional>

#include "core/view_of.h"
#include "dispatch/operations.h"
#include "dispatch/run.h"
#include "dispatch/workspace.h"
#include "ops/args/dense_layer.h"
#include "ops/gemm/describe.h"

namespace gemmsmith::ops {
namespace {

// Quantises x into a workspace, laid out as the GEMM reads it fastest: aligned rows, and scales column by column.
void quantize_and_multiply(GemmProblem& problem, const Argument& x, bool constant_weights, const CallContext& context) {
    const std::int64_t blocks = ceil_div(problem.k, kScaleBlock);
    const std::int64_t pitch = blocks * kScaleBlock;
    const std::int64_t scale_pitch = round_up(problem.m, 4);
    const std::int64_t bytes = problem.m * pitch + blocks * scale_pitch * bytes_of(DType::kFP32);
    dispatch::Workspace workspace(kLinearName, "x in FP8", bytes, problem.device, context);
    const auto matrix = [&](std::int64_t offset, DType dtype, std::int64_t columns,
                            std::array<std::int64_t, 4> strides) {
        const Tensor tensor{workspace.data() + offset, dtype, problem.device, 2, {problem.m, columns}, strides};
        return Argument(kLinearName, "x", tensor).matrix();
    };
    problem.a = {.values = matrix(0, DType::kE4M3, problem.k, {pitch, 1}),
                 .scales = matrix(problem.m * pitch, DType::kFP32, blocks, {1, scale_pitch}),
                 .format = kFp8Rows};
    const Quantization step{.config = {.type = x.dtype(), .plain = ScaleSpan::kAlongRow},
                            .source = view_of(x.matrix()),
                            .plain = {view_of(problem.a.values), view_of(problem.a.scales)},
                            .rows = static_cast<int>(problem.m),
                            .columns = static_cast<int>(problem.k),
                            .pdl_trigger_early = constant_weights};
    dispatch::run_step(kLinearName, problem.device, step, context);
    dispatch::run(problem, context);
}

}  // namespace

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
    // The GEMM may always prefetch its weights: unless the caller has promised that they are constant, the quantiser
    // triggers PDL only after every earlier kernel has finished.
    std::optional<GemmProblem> problem =
        describe_output(d, {.bias = arguments.bias, .constant_weights = true}, weight.columns());
    const std::optional<Tensor> scales = with_full_rank(arguments.weight_scales, weight);
    const Operand b = weight_operand(weight, scales, d);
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
    require_weight_shows_block(weight, scales, b, context);
    problem->b = b;
    quantize_and_multiply(*problem, {kLinearName, "x", x_rows}, arguments.constant_weights, context);
}

}  // namespace gemmsmith::ops
