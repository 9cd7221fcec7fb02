#include "ops/gemm/linear.h"

#include <algorithm>
#include <optional>

#include "dispatch/call_memory.h"
#include "dispatch/run.h"
#include "kernels/common/ue8m0.h"
#include "launch/tuning.h"
#include "ops/args/gemm_parts.h"
#include "ops/args/packed_block.h"
#include "ops/quantize/quantize.h"

namespace gemmsmith::ops {
namespace {

constexpr DenseCall kProduct{{kLinearName, Inputs::kFP8, Suffix::kNT}};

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

// The rows and the elements of K that share one of the weight's scales.
std::array<std::int64_t, 2> checked_block(const Argument& weight, const Argument& scales, const Argument& x) {
    weight.require_rank(2, "[N, K]");
    weight.require_dtype({DType::kE4M3, DType::kE5M2, DType::kInt8, DType::kUInt8, DType::kE2M1},
                         "Quantise it with gemmsmith.quantize(weight, (128, 128)).");
    weight.require_device_of(x);
    scales.require_rank(2, "[row blocks, K blocks]");
    const bool fp4 = is_fp4(weight.tensor().dtype);
    if (fp4) {
        scales.require_dtype({DType::kFP32, DType::kInt32, DType::kUInt8, DType::kUE8M0});
    } else {
        scales.require_dtype({DType::kFP32, DType::kInt32},
                             "Convert it to float32, or give the pair to nn.Linear.from_pair.");
    }
    scales.require_device_of(x);
    const std::int64_t k = weight.columns() * (fp4 ? 2 : 1);
    if (const std::int64_t features = x.shape().values.back(); k != features) {
        refuse(kLinearName, "x is ", x.shape(), " and weight is ", weight.shape(), ", but they must be [..., K] and ",
               fp4 ? "[N, K / 2]. " : "[N, K]. ",
               !fp4 && weight.rows() == features ? "weight looks transposed: pass weight.t() and scales.t()."
                                                 : "Pass operands with the same K.");
    }
    const bool packed = holds_words(scales.tensor());
    const std::array<std::int64_t, 2> block = {fp4 || packed ? 1 : kScaleRows, fp4 ? kMxScaleBlock : kScaleBlock};
    const std::int64_t rows = ceil_div(weight.rows(), block[0]);
    const std::int64_t columns = ceil_div(k, block[1] * (packed ? kScalesPerWord : 1));
    if (const Shape needed = scales.shape_for(1, rows, columns); !scales.has_shape(needed)) {
        refuse(kLinearName, "weight's scales have shape ", scales.shape(), ", but weight is ", weight.shape(), " in ",
               block[0], "x", block[1], " blocks, which needs ", needed.list(), ". ",
               scales.has_shape(scales.shape_for(1, columns, rows)) ? "They look transposed: pass scales.t()."
                                                                    : "Quantise it in such blocks.");
    }
    return block;
}

void require_results_fit(const LinearArguments& arguments, const Argument& x, const Argument& weight,
                         const Argument& out) {
    Tensor needed = arguments.x;
    needed.shape[needed.rank - 1] = weight.rows();
    if (const List shape = Argument(kLinearName, "out", needed).shape();
        !std::ranges::equal(out.shape().values, shape.values)) {
        refuse(kLinearName, "out has shape ", out.shape(), ", but x is ", x.shape(), " and weight is ", weight.shape(),
               ", which needs ", shape, ". Pass an output of that shape.");
    }
    out.require_dtype({DType::kBF16, DType::kFP16, DType::kFP32});
    out.require_device_of(x);
    if (!arguments.bias) {
        return;
    }
    const Argument bias(kLinearName, "bias", *arguments.bias);
    bias.require_rank(1, "[N]");
    bias.require_device_of(x);
    if (bias.columns() != weight.rows()) {
        refuse(kLinearName, "bias has shape ", bias.shape(), ", but weight is ", weight.shape(), ", which needs [",
               weight.rows(), "]. Pass one value for each of its rows.");
    }
}

// Scratch for x in FP8, laid out as the products read fastest: aligned rows, and scales column by column.
class QuantizedInput {
public:
    QuantizedInput(const Tensor& x, const CallContext& context) {
        const std::int64_t rows = x.shape[0];
        const std::int64_t blocks = ceil_div(x.shape[1], kScaleBlock);
        const std::int64_t pitch = blocks * kScaleBlock;
        const std::int64_t scale_pitch = round_up(rows, 4);
        const std::int64_t bytes = rows * pitch + blocks * scale_pitch * bytes_of(DType::kFP32);
        std::byte* memory = memory_.emplace(kLinearName, "x in FP8", bytes, x.device, context).data();
        pair_ = {.data = {memory, DType::kE4M3, x.device, 2, x.shape, {pitch, 1}},
                 .scales = {memory + rows * pitch, DType::kFP32, x.device, 2, {rows, blocks}, {1, scale_pitch}}};
    }

    [[nodiscard]] const QuantizedPair& pair() const { return pair_; }

private:
    std::optional<CallMemory> memory_;
    QuantizedPair pair_;
};

ByteMatrix bytes_in(const Tensor& tensor) {
    return byte_matrix(Argument(kLinearName, "x", tensor).matrix());
}

}  // namespace

void linear(const LinearArguments& arguments, const CallContext& context) {
    const Argument x(kLinearName, "x", arguments.x);
    const Argument weight(kLinearName, "weight", arguments.weight);
    const Argument out(kLinearName, "out", arguments.out);
    const Tensor rows = as_matrix(x);
    const Tensor results = as_matrix(out);
    x.require_dtype({DType::kBF16, DType::kFP16, DType::kFP32});
    const auto block = checked_block(weight, {kLinearName, "weight's scale tensor", arguments.weight_scales}, x);
    require_results_fit(arguments, x, weight, out);

    const QuantizedInput input(rows, context);
    // The quantiser lets the product in only once every earlier kernel has finished, so its weights are constant.
    const std::optional<GemmProblem> problem = describe(kProduct, {.a = input.pair().data,
                                                                   .a_scales = input.pair().scales,
                                                                   .b = arguments.weight,
                                                                   .b_scales = arguments.weight_scales,
                                                                   .d = results,
                                                                   .bias = arguments.bias,
                                                                   .recipe = {.a = {{1, kScaleBlock}}, .b = block},
                                                                   .constant_weights = true});
    if (!problem) {
        return;
    }
    require_words_show_block(kLinearName, "weight", arguments.weight_scales, problem->k, static_cast<int>(block[1]),
                             "Pass MXFP4's scales as plain bytes, and pack FP8's for blocks of 1x128 with "
                             "get_mn_major_tma_aligned_packed_ue8m0_tensor. fp8_gemm_nt takes other blocks.",
                             context);
    if (problem->k > 0 && !engine::thread_tuning().lists) {
        const QuantizeJob job{.config = {.type = rows.dtype, .plain = ScaleSpan::kAlongRow},
                              .source = bytes_in(rows),
                              .plain = {bytes_in(input.pair().data), bytes_in(input.pair().scales)},
                              .rows = static_cast<int>(problem->m),
                              .columns = static_cast<int>(problem->k)};
        run(kLinearName, job, rows.device, context, arguments.constant_weights);
    }
    run(*problem, context);
}

}  // namespace gemmsmith::ops
