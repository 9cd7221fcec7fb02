#include "ops/quantize/quantize.h"

#include <utility>

#include "core/view_of.h"
#include "dispatch/operations.h"
#include "ops/args/gate.h"
#include "ops/args/group_layout.h"
#include "ops/args/operand.h"

namespace gemmsmith::ops {
namespace {

// The tensors of one result.
struct Result {
    Argument data;
    Argument scales;
};

ScaleSpan checked_span(const char* call, const std::array<std::int64_t, 2>& block) {
    const auto [rows, columns] = block;
    const std::int64_t length = std::max(rows, columns);
    if (std::min(rows, columns) == 1 && (length == kScaleBlock || length == kMxScaleBlock)) {
        return rows == 1 ? ScaleSpan::kAlongRow : ScaleSpan::kAlongColumn;
    }
    if (rows != kScaleBlock || columns != kScaleBlock) {
        refuse(call, "block is (", rows, ", ", columns, "). Use (1, 128), (1, 32), (128, 1), (32, 1) or (128, 128).");
    }
    return ScaleSpan::kSquare;
}

// The step without its addresses.
Quantization checked_form(const Argument& x, const QuantizeArguments& arguments) {
    const char* call = x.call();
    x.require_rank(x.rank() == 3 ? 3 : 2, "[rows, columns], or [matrices, rows, columns]");
    x.require_dtype(kFloatTypes);
    if (!arguments.result && !arguments.transposed) {
        refuse(call, "there is no result to write. Pass data and scales, or the transposed pair, or both.");
    }
    const ScaleSpan span = checked_span(call, arguments.block);
    const ScaleSpan transposed_span = checked_span(call, {arguments.block[1], arguments.block[0]});
    if (arguments.activation_clamp && !arguments.swiglu) {
        refuse(call, "activation_clamp is ", *arguments.activation_clamp,
               ", but there is no SwiGLU to clamp. Leave it out.");
    }
    const Quantization step{.config = {.type = x.dtype(),
                                       .plain = arguments.result ? span : ScaleSpan::kAbsent,
                                       .transposed = arguments.transposed ? transposed_span : ScaleSpan::kAbsent,
                                       .block = static_cast<int>(std::ranges::max(arguments.block)),
                                       .swiglu = arguments.swiglu},
                            .matrices = static_cast<int>(x.groups()),
                            .rows = static_cast<int>(x.rows()),
                            .columns = static_cast<int>(x.columns() / (arguments.swiglu ? 2 : 1)),
                            .swiglu_limit = checked_clamp(call, arguments.activation_clamp),
                            .ue8m0 = arguments.ue8m0,
                            .packs_scales = arguments.result && holds_words(arguments.result->scales)};
    if (arguments.swiglu && x.columns() % 2 != 0) {
        refuse(call, "x has shape ", x.shape(), ", but must hold the gate's columns and as many of up. Pass both.");
    }
    if ((arguments.swiglu || step.packs_scales) && !step.config.stays_in_rows()) {
        refuse(call, "block is (", arguments.block[0], ", ", arguments.block[1], "), but ",
               arguments.swiglu ? "SwiGLU is" : "packed scales are",
               " for blocks of one row, with no transposed copy. Use (1, 128) or (1, 32).");
    }
    if (step.packs_scales && !step.ue8m0) {
        refuse(call, "scales has dtype int32, but only powers of two can be packed. Turn ue8m0 on.");
    }
    return step;
}

void require_fits(const Argument& output, DType dtype, const Argument& x, std::int64_t rows, std::int64_t columns) {
    output.require(x.rank(), x.rank() == 2 ? "a matrix, as x is" : "a stack of matrices, as x is", {dtype}, x,
                   "Pass an output of that type.");
    output.require_shape(output.shape_for(x.groups(), rows, columns), x);
}

void require_fits(const Result& result, const Argument& x, std::int64_t rows, std::int64_t columns,
                  const std::array<std::int64_t, 2>& block, bool packed) {
    require_fits(result.data, DType::kE4M3, x, rows, columns);
    require_fits(result.scales, packed ? DType::kInt32 : DType::kFP32, x, ceil_div(rows, block[0]),
                 ceil_div(columns, block[1] * (packed ? kScalesPerWord : 1)));
}

QuantizeTarget checked_target(const Result& result, Outputs& outputs) {
    result.data.require_contiguous_rows();
    return {view_of(outputs.add(result.data)), view_of(outputs.add(result.scales))};
}

// Empty when x has no elements.
std::optional<Quantization> checked_step(const Argument& x, const QuantizeArguments& arguments, int padded_rows) {
    Quantization step = checked_form(x, arguments);
    step.groups.padded_rows = padded_rows;
    std::optional<Result> plain;
    std::optional<Result> transposed;
    if (arguments.result) {
        plain.emplace(
            Result{{x.call(), "data", arguments.result->data}, {x.call(), "scales", arguments.result->scales}});
        require_fits(*plain, x, step.rows, step.columns, arguments.block, step.packs_scales);
    }
    if (arguments.transposed) {
        transposed.emplace(Result{{x.call(), "transposed_data", arguments.transposed->data},
                                  {x.call(), "transposed_scales", arguments.transposed->scales}});
        require_fits(*transposed, x, step.columns, padded_rows > 0 ? padded_rows : step.rows, arguments.block, false);
    }
    if (step.matrices == 0 || step.rows == 0 || step.columns == 0) {
        return std::nullopt;
    }
    const i64 tiles = i64{step.tiles_down(step.config.tile_rows())} * step.tiles_across();
    if (tiles > kMaxExtent / 4 || tiles * step.matrices > kMaxExtent / 4) {  // transposing may make the tiles smaller
        refuse(x.call(), "x has shape ", x.shape(), ", but a call takes at most ", kMaxExtent / 4, " tiles of ",
               step.config.tile_rows(), " x ", kQuantizeTile, ". Split it into smaller ones.");
    }
    Outputs outputs;
    if (plain) {
        step.plain = checked_target(*plain, outputs);
    }
    if (transposed) {
        step.transposed = checked_target(*transposed, outputs);
        for (MatrixView* view : {&step.transposed.codes, &step.transposed.scales}) {
            std::swap(view->row_stride, view->column_stride);  // the kernel indexes them like x
        }
    }
    step.source = view_of(outputs.input(x));
    return step;
}

}  // namespace

void quantize(const char* call, const QuantizeArguments& arguments, const CallContext& context) {
    if (const auto step = checked_step({call, "x", arguments.x}, arguments, 0)) {
        dispatch::run_step(call, arguments.x.device, *step, context);
    }
}

void quantize_groups(const char* call, const QuantizeArguments& arguments, const Tensor& ends,
                     const Tensor& padded_lengths, const CallContext& context) {
    const Argument x(call, "x", arguments.x);
    const Argument offs(call, "offs", ends);
    const Argument lengths(call, "padded_lengths", padded_lengths);
    x.require_rank(2, "[rows, columns]");
    offs.require_rank(1, "[G]", kMaxGroups);
    require_layout_fits(offs, "[G]", offs.columns(), x);
    require_layout_fits(lengths, "[G]", offs.columns(), offs);
    const std::int64_t padded_rows = arguments.transposed ? arguments.transposed->data.shape[1] : 0;
    if (!arguments.result || offs.columns() == 0 || padded_rows <= 0 || padded_rows % kQuantizeTile != 0 ||
        arguments.block != std::array<std::int64_t, 2>{1, kScaleBlock}) {
        refuse(call, "groups need both pairs in blocks of (1, 128), and room for whole blocks in the transposed one.");
    }
    std::optional<Quantization> step = checked_step(x, arguments, clamp_to(padded_rows, kMaxExtent));
    if (!step) {
        return;
    }
    lengths.require_contiguous_rows();
    lengths.require_addressable();
    step->groups.ends = checked_entries(offs, lengths);
    step->groups.padded_lengths = static_cast<int*>(padded_lengths.data);
    step->groups.count = static_cast<int>(offs.columns());
    dispatch::run_step(call, arguments.x.device, *step, context);
}

}  // namespace gemmsmith::ops
