#include "ops/moe/moe.h"

#include <algorithm>

#include "core/view_of.h"
#include "dispatch/linear.h"
#include "dispatch/moe.h"
#include "dispatch/operations.h"
#include "ops/args/packed_block.h"
#include "ops/args/weight_format.h"

namespace gemmsmith::ops {
namespace {

// The size along K, in values.
std::int64_t length_of(const Argument& values) {
    return values.columns() * values_per_element(values);
}

void require_shape(const Argument& argument, const Shape& needed, const char* form, const Argument& source) {
    if (!argument.has_shape(needed)) {
        refuse(argument.call(), argument.name(), " has shape ", argument.shape(), ", but ", source.name(), " is ",
               source.shape(), ", so it must be ", form, " = ", needed, ". Pass a tensor of that shape.");
    }
}

// BF16 tokens or weights.
Operand unscaled_operand(const Argument& values, const std::optional<Tensor>& scales, const Outputs& outputs) {
    if (scales) {
        refuse(values.call(), values.name(), " is bfloat16, but has scales. Pass the tensor alone.");
    }
    return checked_operand(values, outputs);
}

// With a K of up to 128, one word of packed scales fits blocks of 32 and of 128. The default is then the block of
// `like`, the layer's other weight, if both are FP4 or neither is. The scales' bytes must agree with that default.
Operand checked_weights(const Argument& given, const std::optional<Tensor>& scales, bool shuffled_scales,
                        const Outputs& outputs, const CallContext& context, const Operand* like = nullptr) {
    const Argument values = paired_along_k(given);
    const bool fp4 = holds_fp4(values);
    if (shuffled_scales && !is_prepacked(values)) {
        if (!scales || values.dtype() == DType::kBF16 || values.rows() % kShuffledRows != 0) {
            refuse(values.call(), values.name(), " is ", values.dtype(), " ", values.shape(),
                   ", but shuffled scales need a quantised weight with a multiple of ", kShuffledRows,
                   " rows. Leave them in order.");
        }
        constexpr std::array<ScaleBlock, 3> kBlocks = {{{1, kMxScaleBlock}, kPerChannel, {1, kScaleBlock}}};
        Operand operand = checked_operand(values, checked_scales(values, scales), {kBlocks}, outputs);
        operand.format.layout = ScaleLayout::kShuffled;
        return operand;
    }
    if (values.dtype() == DType::kBF16) {
        return unscaled_operand(values, scales, outputs);
    }
    Operand operand = weight_operand(values, scales, outputs);
    if (like != nullptr && like->format.has_block_scales() && like->format.is_fp4() == fp4 && holds_words(scales) &&
        values.columns() <= kScaleBlock) {
        operand.format.block_k = like->format.block_k;
    }
    require_words_show_block(values, scales, operand.format.block_k,
                             "Pass them as float32 or as plain bytes, whose shape says which.", context);
    return operand;
}

void require_layer(const Argument& x, const Argument& gate_up, const Argument& down, const GateFunction& function,
                   bool interleaved) {
    const char* call = x.call();
    const int inputs = function.inputs();
    const char* width = function.has_up() ? "2I" : "I";
    const auto weight_types = {DType::kBF16, DType::kE4M3, DType::kE5M2, DType::kInt8, DType::kUInt8, DType::kE2M1};
    x.require(2, "[T, H]", {DType::kBF16, DType::kE4M3}, x);
    gate_up.require(3, function.has_up() ? "[E, 2I, H]" : "[E, I, H]", types_of_weight(gate_up, weight_types), x);
    down.require(3, "[E, H, I]", types_of_weight(down, weight_types), x);

    const bool plain = gate_up.dtype() == DType::kBF16;
    if (plain != (down.dtype() == DType::kBF16)) {
        refuse(call, "w_gate_up has dtype ", gate_up.dtype(), ", but w_down has ", down.dtype(),
               ". Quantise both or neither.");
    }
    if (plain && x.dtype() != DType::kBF16) {
        refuse(call, "x is quantised, but the weights are bfloat16. Pass bfloat16 tokens, or quantise the weights.");
    }
    const int row_multiple = inputs * (interleaved ? kInterleavedRun : 1);
    if (gate_up.rows() == 0 || gate_up.rows() % row_multiple != 0 || x.columns() == 0 ||
        length_of(gate_up) != x.columns()) {
        refuse(call, "w_gate_up has shape ", gate_up.shape(), " and x has ", x.shape(), ", but they must be ", "[E, ",
               width, holds_fp4(gate_up) ? ", H / 2]" : ", H]", " and [T, H], with H positive and ", width,
               " a positive multiple of ", row_multiple, ". ",
               gate_up.rows() == x.columns() && length_of(gate_up) != x.columns()
                   ? "It looks transposed: pass w_gate_up.mT."
                   : advice_on_columns(gate_up, x.columns(), "Pass each expert's gate rows and up rows together."));
    }
    if (down.groups() != gate_up.groups() || down.rows() != x.columns() || inputs * length_of(down) != gate_up.rows()) {
        refuse(call, "w_down has shape ", down.shape(), ", but must be ",
               holds_fp4(down) ? "[E, H, I / 2]" : "[E, H, I]", ", where w_gate_up gives E = ", gate_up.groups(),
               ", H = ", x.columns(), " and I = ", gate_up.rows() / inputs, " for '", name_of(function.kind), "'. ",
               down.columns() == x.columns() && inputs * down.rows() == gate_up.rows()
                   ? "It looks transposed: pass w_down.mT."
                   : "Pass the same layer's weights.");
    }
    if (gate_up.groups() > kMaxExperts) {
        refuse(call, "w_gate_up has shape ", gate_up.shape(), ", but a call takes at most ", kMaxExperts,
               " experts. Run them in parts with expert_map, and add the results.");
    }
}

TypedView checked_counts(const MoeArguments& arguments, const Argument& gate_up, Outputs& outputs) {
    if (!arguments.counts) {
        return {};
    }
    const Argument counts(arguments.call, "counts", *arguments.counts);
    counts.require(1, "[E]", {DType::kInt32}, gate_up);
    require_shape(counts, {{gate_up.groups()}, 1}, "[E]", gate_up);
    return view_of(outputs.add(counts));
}

Routing checked_routing(const MoeArguments& arguments, const Argument& x, const Argument& gate_up, Outputs& outputs) {
    const Argument indices(arguments.call, "topk_idx", arguments.topk_idx);
    const Argument weights(arguments.call, "topk_weights", arguments.topk_weights);
    indices.require(2, "[T, top-k]", {DType::kInt32, DType::kInt64}, x);
    weights.require(2, "[T, top-k]", {DType::kFP32, DType::kBF16, DType::kFP16}, x);
    const Shape shape{{x.rows(), indices.columns()}, 2};
    require_shape(indices, shape, "[T, top-k]", x);
    require_shape(weights, shape, "[T, top-k]", indices);
    const std::int64_t most_slots = std::min(kMaxExtent, kMaxOutputElements / std::max(x.columns(), gate_up.rows()));
    if (indices.rows() * indices.columns() > most_slots) {
        refuse(arguments.call, "topk_idx has shape ", indices.shape(), ", but this layer takes at most ", most_slots,
               " slots. Pass fewer tokens at a time.");
    }
    const TypedView counts = checked_counts(arguments, gate_up, outputs);
    Routing routing{.indices = view_of(outputs.input(indices)),
                    .weights = view_of(outputs.input(weights)),
                    .counts = counts,
                    .tokens = static_cast<int>(x.rows()),
                    .top_k = static_cast<int>(indices.columns()),
                    .experts = static_cast<int>(gate_up.groups()),
                    .numbers = static_cast<int>(gate_up.groups())};
    if (arguments.expert_map) {
        const Argument map(arguments.call, "expert_map", *arguments.expert_map);
        map.require(1, "[all experts]", {DType::kInt32, DType::kInt64}, x);
        routing.expert_map = view_of(outputs.input(map));
        routing.numbers = static_cast<int>(map.columns());
    }
    return routing;
}

// The hidden activations h are quantised like the tokens: in the same blocks, and to powers of two if those are.
Activations checked_tokens(const MoeArguments& arguments, const Argument& x, int block_of_weights,
                           const Outputs& outputs) {
    const std::int64_t block = arguments.scale_block == 0 ? kScaleBlock : arguments.scale_block;
    if (block != kScaleBlock && block != kMxScaleBlock) {
        refuse(arguments.call, "scale_block is ", block, ", but must be ", kScaleBlock, " or ", kMxScaleBlock, ".");
    }
    const std::array<ScaleBlock, 2> blocks = {{{1, static_cast<int>(block)}, {1, kMxScaleBlock}}};
    const auto scaled_operand = [&] {
        const Argument scales = checked_scales(x, arguments.x.scales, {DType::kFP32, DType::kInt32},
                                               "Convert it first, or view UE8M0 bytes as int32 words.");
        return checked_operand(x, scales, {std::span(blocks).first(arguments.scale_block == 0 ? 2 : 1)}, outputs);
    };
    const Operand operand =
        x.dtype() == DType::kBF16 ? unscaled_operand(x, arguments.x.scales, outputs) : scaled_operand();
    if (arguments.scale_block == 0 && fits_both_blocks(arguments.x.scales, x.columns())) {
        refuse(arguments.call, "x's scales are one packed word for ", x.columns(), " elements, which fits blocks of ",
               kMxScaleBlock, " and of ", kScaleBlock, ". Pass them as float32, whose shape says which.");
    }
    const int own_block = arguments.scale_block == 0 ? block_of_weights : blocks.front().k;
    const int chosen = arguments.x.scales ? operand.format.block_k : own_block;
    return {.values = view_of(operand.values),
            .scales = view_of(operand.scales),
            .columns = static_cast<int>(x.columns()),
            .block = chosen,
            .ue8m0 = arguments.ue8m0 || holds_words(arguments.x.scales) || chosen == kMxScaleBlock};
}

// Block scales of interleaved rows are spread by a kernel, which knows one form of them.
void require_spreadable(const Argument& gate_up, const Operand& operand) {
    const int rows = operand.format.block_rows;
    if (rows > 1 && (rows != kScaleRows || bytes_of(operand.scales.dtype) == 1)) {
        refuse(gate_up.call(), "w_gate_up is interleaved, and has ", operand.scales.dtype, " scales for blocks of ",
               rows, " rows. Pass scales for each row, or float32 ones for blocks of ", kScaleRows, " rows.");
    }
}

int expected_rows(const MoeArguments& arguments, const Routing& routing) {
    require_not_negative(arguments.call, "expected_m", arguments.expected_m,
                         " Pass the rows that an expert usually gets.");
    const std::int64_t even_share = ceil_div<std::int64_t>(routing.slots(), std::max(routing.numbers, 1));
    return clamp_to(arguments.expected_m > 0 ? arguments.expected_m : even_share, routing.slots());
}

TypedView checked_out(const Argument& out, const Shape& shape, const Argument& source, Outputs& outputs) {
    out.require(2, "[T, H]", {DType::kBF16, DType::kFP32}, source);
    require_shape(out, shape, "[T, H]", source);
    return view_of(outputs.add(out));
}

}  // namespace

void moe(const MoeArguments& arguments, const CallContext& context) {
    const char* call = arguments.call;
    const Argument x(call, "x", arguments.x.values);
    const Argument gate_up(call, "w_gate_up", arguments.w_gate_up.values);
    const Argument down(call, "w_down", arguments.w_down.values);
    const GateFunction function = checked_gate_function(call, arguments.gate);
    if (arguments.interleaved && (arguments.gate.alternating_rows || !function.has_up())) {
        refuse(call, "interleaved is on, but ", function.has_up() ? "so is alternating_rows" : "there are no up rows",
               ". Turn it off.");
    }
    require_layer(x, gate_up, down, function, arguments.interleaved);

    Outputs outputs;
    const TypedView out = checked_out({call, "out", arguments.out}, {{x.rows(), x.columns()}, 2}, x, outputs);
    const Routing routing = checked_routing(arguments, x, gate_up, outputs);
    const bool shuffled = arguments.shuffled_scales;
    const Operand w_gate_up = checked_weights(gate_up, arguments.w_gate_up.scales, shuffled, outputs, context);
    const Operand w_down = checked_weights(down, arguments.w_down.scales, shuffled, outputs, context, &w_gate_up);
    const int block =
        std::min(dispatch::input_format(w_gate_up.format).block_k, dispatch::input_format(w_down.format).block_k);
    const Activations tokens = checked_tokens(arguments, x, block, outputs);
    if (arguments.interleaved) {
        require_spreadable(gate_up, w_gate_up);
    }
    const dispatch::MoeProblem problem{.call = call,
                                       .device = x.tensor().device,
                                       .routing = routing,
                                       .x = tokens,
                                       .w_gate_up = w_gate_up,
                                       .w_down = w_down,
                                       .out = out,
                                       .intermediate = static_cast<int>(length_of(down)),
                                       .expected_rows = expected_rows(arguments, routing),
                                       .gate = checked_gate(arguments.gate, function, gate_up, down, outputs),
                                       .interleaved = arguments.interleaved};
    if (routing.slots() > 0 && routing.experts > 0 && routing.numbers > 0) {
        dispatch::run(problem, context);
    } else if (routing.tokens > 0) {
        dispatch::run_step(call, problem.device,
                           Combination{.target = out, .tokens = routing.tokens, .columns = problem.x.columns}, context);
    }
}

void moe_combine(const Tensor& out, const Tensor& rows, const Tensor& positions, const CallContext& context) {
    const Argument source(kMoeName, "rows", rows);
    const Argument slot_rows(kMoeName, "positions", positions);
    source.require(2, "[N, H]", {DType::kBF16, DType::kFP32}, source);
    slot_rows.require(2, "[T, slots]", {DType::kInt32}, source);
    Outputs outputs;
    const TypedView target =
        checked_out({kMoeName, "out", out}, {{slot_rows.rows(), source.columns()}, 2}, slot_rows, outputs);
    const Combination combination{.source = view_of(outputs.input(source)),
                                  .slot_rows = view_of(outputs.input(slot_rows)),
                                  .target = target,
                                  .tokens = static_cast<int>(slot_rows.rows()),
                                  .top_k = static_cast<int>(slot_rows.columns()),
                                  .rows = static_cast<int>(source.rows()),
                                  .columns = static_cast<int>(source.columns())};
    if (target.data != nullptr) {
        dispatch::run_step(kMoeName, rows.device, combination, context);
    }
}

}  // namespace gemmsmith::ops
