#include "ops/gemm/linear.h"

#include <algorithm>
#include <optional>

#include "core/view_of.h"
#include "dispatch/operations.h"
#include "dispatch/run.h"
#include "dispatch/workspace.h"
#include "ops/args/packed_block.h"
#include "ops/gemm/describe.h"

namespace gemmsmith::ops {
namespace {

// The tensor as a matrix, with all dimensions but the last as its rows.
Tensor as_matrix(const Argument& argument) {
    const Tensor& tensor = argument.tensor();
    if (tensor.rank == 0) {
        refuse(kLinearName, argument.name(), " has shape [], but must be [..., features]. Give it a dimension.");
    }
    argument.require_rank(std::clamp(tensor.rank, 1, Tensor::kMaxRank), "[..., features]");
    const int last = tensor.rank - 1;
    const auto leading = argument.shape().values.first(last);
    const bool has_rows = std::ranges::find(leading, 0) == leading.end();
    const bool has_elements = has_rows && tensor.shape[last] > 0;
    if (has_elements) {
        argument.require_addressable();
    }
    Tensor matrix{.data = tensor.data,
                  .dtype = tensor.dtype,
                  .device = tensor.device,
                  .rank = 2,
                  .shape = {has_rows ? 1 : 0, tensor.shape[last]},
                  .strides = {0, tensor.strides[last]}};
    for (int axis = last - 1; axis >= 0 && has_rows; --axis) {
        if (matrix.shape[0] == 1) {
            matrix.strides[0] = tensor.strides[axis];
        } else if (has_elements && tensor.shape[axis] > 1 &&
                   tensor.strides[axis] != matrix.shape[0] * matrix.strides[0]) {
            refuse(kLinearName, argument.name(), " has shape ", argument.shape(), " and strides ", argument.strides(),
                   ", so its rows are not evenly spaced. Pass a contiguous copy.");
        }
        matrix.shape[0] *= tensor.shape[axis];
        if (matrix.shape[0] > kMaxExtent) {
            refuse(kLinearName, argument.name(), " has shape ", argument.shape(), ", but a call takes at most ",
                   kMaxExtent, " rows. Split it into smaller ones.");
        }
    }
    return matrix;
}

// The weight, with FP4 counted in values.
Argument checked_weight(const Argument& given, const Argument& x) {
    given.require(2, "[N, K]", kQuantizedTypes, x, "Quantise it with gemmsmith.quantize(weight, (128, 128)).");
    const bool fp4 = holds_fp4(given);
    if (const std::int64_t features = x.shape().values.back(); given.columns() * (fp4 ? 2 : 1) != features) {
        refuse(kLinearName, "x is ", x.shape(), " and weight is ", given.shape(), ", but they must be [..., K] and ",
               fp4 ? "[N, K / 2]. " : "[N, K]. ",
               !fp4 && given.rows() == features ? "weight looks transposed: pass weight.t() and scales.t()."
                                                : "Pass operands with the same K.");
    }
    return paired_along_k(given);
}

// The dtypes decide the block: 1 x 32 for FP4, and for FP8 128 x 128, or 1 x 128 if its scales are packed.
// FP32 scales of FP8 may also be per channel or per tensor, which their shape shows.
Operand weight_operand(const Argument& weight, const std::optional<Tensor>& given, const Outputs& outputs) {
    const bool fp4 = holds_fp4(weight);
    const Argument scales = fp4 ? checked_scales(weight, given)
                                : checked_scales(weight, given, {DType::kFP32, DType::kInt32},
                                                 "Convert it to float32, or give the pair to nn.Linear.from_pair.");
    const std::array blocks = {
        ScaleBlock{fp4 || holds_words(given) ? 1 : kScaleRows, fp4 ? kMxScaleBlock : kScaleBlock}, kPerTensor,
        kPerChannel};
    const auto advice = [fp4] {
        return fp4 ? "Quantise it in such blocks."
                   : "Quantise it in such blocks, or pass one scale for each row, or one in all.";
    };
    return checked_operand(weight, scales, {.blocks = blocks, .advice = advice}, outputs);
}

void require_out_fits(const Argument& out, const Argument& x, const Argument& weight) {
    std::array needed = x.tensor().shape;
    needed[x.rank() - 1] = weight.rows();
    if (const List shape{std::span(needed).first(x.rank())}; !out.has_shape(shape)) {
        refuse(kLinearName, "out has shape ", out.shape(), ", but x is ", x.shape(), " and weight is ", weight.shape(),
               ", which needs ", shape, ". Pass an output of that shape.");
    }
    out.require_dtype(kFloatTypes);
    out.require_device_of(x);
}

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
    if (!problem) {
        return;
    }
    problem->epilogue.activation = arguments.activation;
    if (problem->k == 0) {
        dispatch::run(*problem, context);
        return;
    }
    require_words_show_block(weight, scales, b.format.block_k,
                             "Pass MXFP4's scales as plain bytes, and pack FP8's for blocks of 1x128 with "
                             "get_mn_major_tma_aligned_packed_ue8m0_tensor. fp8_gemm_nt takes other blocks.",
                             context);
    problem->b = b;
    quantize_and_multiply(*problem, {kLinearName, "x", x_rows}, arguments.constant_weights, context);
}

}  // namespace gemmsmith::ops
