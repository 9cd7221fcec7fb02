#include "ops/moe/moe.h"

#include <algorithm>
#include <string>
#include <vector>

#include "dispatch/moe.h"
#include "kernels/common/ue8m0.h"
#include "ops/args/gemm_parts.h"
#include "ops/args/packed_block.h"
#include "ops/quantize/quantize.h"

namespace gemmsmith::ops {
namespace {

bool has_elements(const Argument& argument) {
    return std::ranges::find(argument.shape().values, 0) == argument.shape().values.end();
}

bool holds_fp4(const Argument& values) {
    return is_fp4(values.tensor().dtype);
}

std::int64_t length_of(const Argument& values) {
    return values.columns() * (holds_fp4(values) ? 2 : 1);
}

// The tensors that a call writes. No other may overlap them.
class Outputs {
public:
    Matrix add(const Argument& output) {
        if (!has_elements(output)) {
            return {};
        }
        const Matrix matrix = input(output);
        output.require_distinct_elements();
        outputs_.push_back(output);
        return matrix;
    }

    [[nodiscard]] Matrix input(const Argument& input) const {
        if (!has_elements(input)) {
            return {};
        }
        input.require_addressable();
        for (const Argument& output : outputs_) {
            output.require_apart_from(input);
        }
        return input.matrix();
    }

private:
    std::vector<Argument> outputs_;
};

void require_shape(const Argument& argument, const Shape& needed, const char* form, const Argument& source) {
    if (!argument.has_shape(needed)) {
        refuse(argument.call(), argument.name(), " has shape ", argument.shape(), ", but ", source.name(), " is ",
               source.shape(), ", so it must be ", form, " = ", needed.list(), ". Pass a tensor of that shape.");
    }
}

void require_matrix(const Argument& argument, int rank, const char* form, std::initializer_list<DType> dtypes,
                    const Argument& x) {
    argument.require_rank(rank, form);
    argument.require_dtype(dtypes);
    argument.require_device_of(x);
}

// The scales' shape says which of these blocks they are for. Where several fit, the first counts.
struct Blocks {
    std::vector<int> rows;
    std::vector<int> columns;
};

Operand checked_operand(const Argument& values, const char* scales_name, const std::optional<Tensor>& given_scales,
                        const Blocks& blocks, const Outputs& outputs) {
    Operand operand{.values = outputs.input(values)};
    operand.values.dtype = holds_fp4(values) ? DType::kE2M1 : values.tensor().dtype;
    if (operand.values.dtype == DType::kBF16) {
        if (given_scales) {
            refuse(values.call(), values.name(), " is bfloat16, but has scales. Pass the tensor alone.");
        }
        return operand;
    }
    const Argument scales = checked_scales(values, scales_name, given_scales, holds_fp4(values));
    const auto shape_for = [&](int rows, int columns) {
        const int per_scale = columns * (holds_words(scales.tensor()) ? kScalesPerWord : 1);
        return scales.shape_for(values.groups(), ceil_div(values.rows(), rows), ceil_div(length_of(values), per_scale));
    };
    for (const int rows : blocks.rows) {
        for (const int columns : blocks.columns) {
            if (scales.has_shape(shape_for(rows, columns))) {
                return {operand.values, outputs.input(scales), rows, columns};
            }
        }
    }
    const Shape usual = shape_for(blocks.rows.front(), blocks.columns.front());
    const bool transposed = scales.shape_for(scales.groups(), scales.columns(), scales.rows()).sizes == usual.sizes;
    refuse(values.call(), values.name(), "'s scales have shape ", scales.shape(), ", but ", values.name(), " is ",
           values.shape(), ", which in ", blocks.rows.front(), "x", blocks.columns.front(), " blocks needs ",
           usual.list(), ". ",
           transposed ? concat("They look transposed: pass scales", scales.transpose_method(), ".")
                      : "Pass one scale for each block, partial ones too.");
}

// In a row of up to 128, one word of scales fits both blocks. The default is then that of `like`, if both are FP4 or
// neither is, and require_shown_block() holds the bytes to it.
Operand checked_weights(const Argument& values, const char* scales_name, const std::optional<Tensor>& scales,
                        bool shuffled_scales, const Outputs& outputs, const Operand* like = nullptr) {
    Blocks blocks = holds_fp4(values) ? Blocks{{1}, {kMxScaleBlock, kScaleBlock}}
                                      : Blocks{{kScaleRows, 1}, {kScaleBlock, kMxScaleBlock}};
    if (like != nullptr && (like->values.dtype == DType::kE2M1) == holds_fp4(values) && holds_words(scales) &&
        like->k_per_scale == blocks.columns.back()) {
        std::ranges::reverse(blocks.columns);
    }
    if (shuffled_scales) {
        if (!scales || values.rows() % kShuffledRows != 0) {
            refuse(values.call(), values.name(), " is ", values.tensor().dtype, " ", values.shape(),
                   ", but shuffled scales need MXFP4 or MXFP8 with a multiple of ", kShuffledRows,
                   " rows. Leave them in order.");
        }
        blocks = {{1}, {kMxScaleBlock}};
    }
    Operand operand = checked_operand(values, scales_name, scales, blocks, outputs);
    operand.shuffled_scales = shuffled_scales;
    return operand;
}

void require_shown_block(const Argument& values, const std::optional<Tensor>& scales, const Operand& operand,
                         const CallContext& context) {
    if (!operand.shuffled_scales) {  // which are always for blocks of 32
        require_words_show_block(values.call(), values.name(), scales, length_of(values), operand.k_per_scale,
                                 holds_fp4(values) ? "Pass them as float32 or as plain bytes, whose shape says which."
                                                   : "Pass them as float32, whose shape says which.",
                                 context);
    }
}

void require_layer(const Argument& x, const Argument& gate_up, const Argument& down, bool interleaved) {
    const char* call = x.call();
    const auto weight_types = {DType::kBF16, DType::kE4M3, DType::kE5M2, DType::kInt8, DType::kUInt8, DType::kE2M1};
    require_matrix(x, 2, "[T, H]", {DType::kBF16, DType::kE4M3}, x);
    require_matrix(gate_up, 3, "[E, 2I, H]", weight_types, x);
    require_matrix(down, 3, "[E, H, I]", weight_types, x);

    const bool plain = gate_up.tensor().dtype == DType::kBF16;
    if (plain != (down.tensor().dtype == DType::kBF16)) {
        refuse(call, "w_gate_up has dtype ", gate_up.tensor().dtype, ", but w_down has ", down.tensor().dtype,
               ". Quantise both or neither.");
    }
    if (plain && x.tensor().dtype != DType::kBF16) {
        refuse(call, "x is quantised, but the weights are bfloat16. Pass bfloat16 tokens, or quantise the weights.");
    }
    const int run = 2 * (interleaved ? kInterleavedRun : 1);
    if (gate_up.rows() == 0 || gate_up.rows() % run != 0 || x.columns() == 0 || length_of(gate_up) != x.columns()) {
        refuse(call, "w_gate_up has shape ", gate_up.shape(), " and x has ", x.shape(), ", but they must be ",
               holds_fp4(gate_up) ? "[E, 2I, H / 2]" : "[E, 2I, H]", " and [T, H], with H positive and 2I a positive ",
               "multiple of ", run, ". ",
               gate_up.rows() == x.columns() && length_of(gate_up) != x.columns()
                   ? "It looks transposed: pass w_gate_up.mT."
                   : "Pass each expert's gate rows and up rows together.");
    }
    if (down.groups() != gate_up.groups() || down.rows() != x.columns() || 2 * length_of(down) != gate_up.rows()) {
        refuse(call, "w_down has shape ", down.shape(), ", but must be ",
               holds_fp4(down) ? "[E, H, I / 2]" : "[E, H, I]", ", where w_gate_up gives E = ", gate_up.groups(),
               ", H = ", x.columns(), " and I = ", gate_up.rows() / 2, ". ",
               down.columns() == x.columns() && 2 * down.rows() == gate_up.rows()
                   ? "It looks transposed: pass w_down.mT."
                   : "Pass the same layer's weights.");
    }
    if (gate_up.groups() > kMaxExperts) {
        refuse(call, "w_gate_up has shape ", gate_up.shape(), ", but a call takes at most ", kMaxExperts,
               " experts. Run them in parts with expert_map, and add the results.");
    }
}

MatrixView checked_counts(const MoeArguments& arguments, const Argument& gate_up, Outputs& outputs) {
    if (!arguments.counts) {
        return {};
    }
    const Argument counts(arguments.call, "counts", *arguments.counts);
    require_matrix(counts, 1, "[E]", {DType::kInt32}, gate_up);
    require_shape(counts, {{gate_up.groups()}, 1}, "[E]", gate_up);
    return view_of(outputs.add(counts));
}

Routing checked_routing(const MoeArguments& arguments, const Argument& x, const Argument& gate_up, Outputs& outputs) {
    const Argument indices(arguments.call, "topk_idx", arguments.topk_idx);
    const Argument weights(arguments.call, "topk_weights", arguments.topk_weights);
    require_matrix(indices, 2, "[T, top-k]", {DType::kInt32, DType::kInt64}, x);
    require_matrix(weights, 2, "[T, top-k]", {DType::kFP32, DType::kBF16, DType::kFP16}, x);
    const Shape shape{{x.rows(), indices.columns()}, 2};
    require_shape(indices, shape, "[T, top-k]", x);
    require_shape(weights, shape, "[T, top-k]", indices);
    const std::int64_t most_slots = std::min(kMaxExtent, kMaxOutputElements / std::max(x.columns(), gate_up.rows()));
    if (indices.rows() * indices.columns() > most_slots) {
        refuse(arguments.call, "topk_idx has shape ", indices.shape(), ", but this layer takes at most ", most_slots,
               " slots. Pass fewer tokens at a time.");
    }
    const MatrixView counts = checked_counts(arguments, gate_up, outputs);
    Routing routing{.indices = view_of(outputs.input(indices)),
                    .weights = view_of(outputs.input(weights)),
                    .counts = counts,
                    .tokens = static_cast<int>(x.rows()),
                    .top_k = static_cast<int>(indices.columns()),
                    .experts = static_cast<int>(gate_up.groups()),
                    .numbers = static_cast<int>(gate_up.groups())};
    if (arguments.expert_map) {
        const Argument map(arguments.call, "expert_map", *arguments.expert_map);
        require_matrix(map, 1, "[all experts]", {DType::kInt32, DType::kInt64}, x);
        routing.expert_map = view_of(outputs.input(map));
        routing.numbers = static_cast<int>(map.columns());
    }
    return routing;
}

// Quantised tokens pass their block on to h, and their rounding if it can be told.
Activations checked_tokens(const MoeArguments& arguments, const Argument& x, const Outputs& outputs) {
    const std::int64_t block = arguments.scale_block == 0 ? kScaleBlock : arguments.scale_block;
    if (block != kScaleBlock && block != kMxScaleBlock) {
        refuse(arguments.call, "scale_block is ", block, ", but must be ", kScaleBlock, " or ", kMxScaleBlock, ".");
    }
    Blocks blocks{{1}, {static_cast<int>(block)}};
    if (arguments.scale_block == 0) {
        blocks.columns.push_back(kMxScaleBlock);
    }
    const Operand operand = checked_operand(x, "x's scale tensor", arguments.x.scales, blocks, outputs);
    if (arguments.scale_block == 0 && fits_both_blocks(arguments.x.scales, x.columns())) {
        refuse(arguments.call, "x's scales are one packed word for ", x.columns(), " elements, which fits blocks of ",
               kMxScaleBlock, " and of ", kScaleBlock, ". Pass them as float32, whose shape says which.");
    }
    const int chosen = arguments.x.scales ? operand.k_per_scale : blocks.columns.front();
    return {.values = view_of(operand.values),
            .scales = view_of(operand.scales),
            .columns = static_cast<int>(x.columns()),
            .block = chosen,
            .ue8m0 = arguments.ue8m0 || holds_words(arguments.x.scales) || chosen == kMxScaleBlock};
}

int expected_rows(const MoeArguments& arguments, const Routing& routing) {
    if (arguments.expected_m < 0) {
        refuse(arguments.call, "expected_m is ", arguments.expected_m,
               ", but may not be negative. Pass the rows that an expert usually gets.");
    }
    const std::int64_t even_share = ceil_div<std::int64_t>(routing.slots(), std::max(routing.numbers, 1));
    return clamp_to(arguments.expected_m > 0 ? arguments.expected_m : even_share, routing.slots());
}

MatrixView checked_out(const Argument& out, const Shape& shape, const Argument& source, Outputs& outputs) {
    require_matrix(out, 2, "[T, H]", {DType::kBF16, DType::kFP32}, source);
    require_shape(out, shape, "[T, H]", source);
    return view_of(outputs.add(out));
}

}  // namespace

void moe(const MoeArguments& arguments, const CallContext& context) {
    const char* call = arguments.call;
    const Argument x(call, "x", arguments.x.values);
    const Argument gate_up(call, "w_gate_up", arguments.w_gate_up.values);
    const Argument down(call, "w_down", arguments.w_down.values);
    require_layer(x, gate_up, down, arguments.interleaved);

    Outputs outputs;
    const MatrixView out = checked_out({call, "out", arguments.out}, {{x.rows(), x.columns()}, 2}, x, outputs);
    const Routing routing = checked_routing(arguments, x, gate_up, outputs);
    const Activations tokens = checked_tokens(arguments, x, outputs);
    const Operand w_gate_up = checked_weights(gate_up, "w_gate_up's scale tensor", arguments.w_gate_up.scales,
                                              arguments.shuffled_scales, outputs);
    const Operand w_down = checked_weights(down, "w_down's scale tensor", arguments.w_down.scales,
                                           arguments.shuffled_scales, outputs, &w_gate_up);
    require_shown_block(gate_up, arguments.w_gate_up.scales, w_gate_up, context);
    require_shown_block(down, arguments.w_down.scales, w_down, context);
    const MoeProblem problem{.call = call,
                             .device = x.tensor().device,
                             .routing = routing,
                             .x = tokens,
                             .w_gate_up = w_gate_up,
                             .w_down = w_down,
                             .out = out,
                             .intermediate = static_cast<int>(gate_up.rows() / 2),
                             .expected_rows = expected_rows(arguments, routing),
                             .clamp = checked_clamp(call, arguments.activation_clamp),
                             .interleaved = arguments.interleaved};
    if (routing.slots() > 0 && routing.experts > 0 && routing.numbers > 0) {
        run(problem, context);
    } else if (routing.tokens > 0) {
        run(call, problem.device, {.target = out, .tokens = routing.tokens, .columns = problem.x.columns}, context);
    }
}

void moe_combine(const Tensor& out, const Tensor& rows, const Tensor& positions, const CallContext& context) {
    const Argument source(kMoeName, "rows", rows);
    const Argument slot_rows(kMoeName, "positions", positions);
    require_matrix(source, 2, "[N, H]", {DType::kBF16, DType::kFP32}, source);
    require_matrix(slot_rows, 2, "[T, slots]", {DType::kInt32}, source);
    Outputs outputs;
    const MatrixView target =
        checked_out({kMoeName, "out", out}, {{slot_rows.rows(), source.columns()}, 2}, slot_rows, outputs);
    const Combination combination{.source = view_of(outputs.input(source)),
                                  .slot_rows = view_of(outputs.input(slot_rows)),
                                  .target = target,
                                  .tokens = static_cast<int>(slot_rows.rows()),
                                  .top_k = static_cast<int>(slot_rows.columns()),
                                  .rows = static_cast<int>(source.rows()),
                                  .columns = static_cast<int>(source.columns())};
    if (target.data != nullptr) {
        run(kMoeName, rows.device, combination, context);
    }
}

}  // namespace gemmsmith::ops
