#include "ops/quantize/quantize.h"

#include <bit>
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
    const bool fp4 = arguments.result && holds_fp4({call, "data", arguments.result->data});
    const Quantization step{.config = {.type = x.dtype(),
                                       .plain = arguments.result ? span : ScaleSpan::kAbsent,
                                       .transposed = arguments.transposed ? transposed_span : ScaleSpan::kAbsent,
                                       .block = static_cast<int>(std::ranges::max(arguments.block)),
                                       .swiglu = arguments.swiglu,
                                       .codes = fp4 ? DType::kE2M1 : DType::kE4M3},
                            .matrices = static_cast<int>(x.groups()),
                            .rows = static_cast<int>(x.rows()),
                            .columns = static_cast<int>(x.columns() / (arguments.swiglu ? 2 : 1)),
                            .swiglu_limit = checked_clamp(call, arguments.activation_clamp),
                            .ue8m0 = arguments.ue8m0,
                            .packs_scales = arguments.result && holds_words(arguments.result->scales)};
    if (arguments.swiglu && x.columns() % 2 != 0) {
        refuse(call, "x has shape ", x.shape(), ", but must hold the gate's columns and as many of up. Pass both.");
    }
    if (step.columns % step.config.codes_per_byte() != 0) {
        refuse(call, "x has shape ", x.shape(), ", but a byte of FP4 holds two columns. Pad it to an even number.");
    }
    if ((arguments.swiglu || fp4 || step.packs_scales) && !step.config.stays_in_rows()) {
        const char* format = fp4 ? "FP4 is" : "packed scales are";
        refuse(call, "block is (", arguments.block[0], ", ", arguments.block[1], "), but ",
               arguments.swiglu ? "SwiGLU is" : format,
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
                  const std::array<std::int64_t, 2>& block, bool packed, bool fp4) {
    require_fits(result.data, fp4 ? result.data.dtype() : DType::kE4M3, x, rows, fp4 ? columns / 2 : columns);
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
        require_fits(*plain, x, step.rows, step.columns, arguments.block, step.packs_scales, step.config.is_fp4());
    }
    if (arguments.transposed) {
        transposed.emplace(Result{{x.call(), "transposed_data", arguments.transposed->data},
                                  {x.call(), "transposed_scales", arguments.transposed->scales}});
        require_fits(*transposed, x, step.columns, padded_rows > 0 ? padded_rows : step.rows, arguments.block, false,
                     false);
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

void dequantize(const char* call, const QuantizedPair& pair, std::int64_t block, const Tensor& values,
                const CallContext& context) {
    const Argument data(call, "the data", pair.data);
    const Argument scales(call, "the scale tensor", pair.scales);
    const Argument result(call, "the result", values);
    const int rank = data.rank() == 3 ? 3 : 2;
    const char* form = "[rows, columns], or [matrices, rows, columns]";
    data.require(rank, form, {DType::kInt8, DType::kUInt8, DType::kE2M1}, result);
    scales.require(rank, form, {DType::kFP32, DType::kInt32, DType::kUInt8, DType::kUE8M0}, data);
    result.require(rank, form, {DType::kFP32}, data);
    if (block != kMxScaleBlock / 2 && block != kMxScaleBlock && block != kScaleBlock) {
        refuse(call, "block is (1, ", block, "). Use (1, 16), (1, 32) or (1, 128).");
    }
    const bool packed = holds_words(pair.scales);
    const std::int64_t scale_columns = ceil_div(2 * data.columns(), block * (packed ? kScalesPerWord : 1));
    scales.require_shape(scales.shape_for(data.groups(), data.rows(), scale_columns), data, "Pass the pair's block.");
    result.require_shape(result.shape_for(data.groups(), data.rows(), 2 * data.columns()), data);
    if (!result.has_elements()) {
        return;
    }
    result.require_contiguous_rows();
    Outputs outputs;
    Dequantization step{.values = view_of(outputs.add(result)),
                        .scale_type = bytes_of(scales.dtype()) == 1 ? DType::kUE8M0 : scales.dtype(),
                        .block_shift = std::countr_zero(static_cast<u32>(block)),
                        .matrices = static_cast<int>(result.groups()),
                        .rows = static_cast<int>(result.rows()),
                        .columns = static_cast<int>(result.columns())};
    if (step.tiles() > kMaxExtent) {
        refuse(call, "the data has shape ", data.shape(), ", but a call takes at most ", kMaxExtent, " tiles of ",
               Dequantization::kTileRows, " x ", kQuantizeTile, ". Split it into smaller ones.");
    }
    step.codes = view_of(outputs.input(data));
    step.scales = view_of(outputs.input(scales));
    step.values.has_vectors &= step.values.group_stride % 16 == 0;
    dispatch::run_step(call, values.device, step, context);
}

}  // namespace gemmsmith::ops
