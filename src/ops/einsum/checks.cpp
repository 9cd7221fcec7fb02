#include "ops/einsum/checks.h"

#include <algorithm>

#include "ops/gemm/describe.h"

namespace gemmsmith::ops {
namespace {

// A tensor with the letters of its dimensions.
struct Labelled {
    Argument argument;
    const Term& term;

    [[nodiscard]] std::int64_t size_of(char letter) const { return argument.tensor().shape[term.dimension_of(letter)]; }
};

// Applies a GEMM's checks of dtypes and devices, by showing them matrices of one element.
void require_types(const GemmCall& call, GemmArguments arguments) {
    for (Tensor* tensor : {&arguments.a, &arguments.b, &arguments.d}) {
        tensor->rank = 2;
        tensor->shape = {1, 1};
    }
    const auto [a, b, d, scaled] = checked_tensors(call, arguments, {.a = 2, .b = 2, .d = 2});
    for (const Argument& operand : {a, b}) {
        if (operand.pairs() != Pairs::kNone) {
            refuse(call.name, operand.name(), " has dtype ", operand.dtype(),
                   ", which holds FP4, but an einsum takes only FP8. Use fp8_fp4_gemm_nt, or its masked form.");
        }
    }
}

// The letters as "[b, h, r]".
auto form_of(const Term& term) {
    std::array<char, 3 * Tensor::kMaxRank + 1> form{'['};
    std::size_t length = 1;
    for (const char letter : term.text()) {
        if (length > 1) {
            form[length++] = ',';
            form[length++] = ' ';
        }
        form[length++] = letter;
    }
    form[length] = ']';
    return form;
}

void require_same_sizes(const Expression& expression, const Labelled& first, const Labelled& second) {
    for (const char letter : first.term.text()) {
        if (second.term.has(letter) && first.size_of(letter) != second.size_of(letter)) {
            refuse(first.argument.call(), second.argument.name(), " has shape ", second.argument.shape(), " and ",
                   first.argument.name(), " has ", first.argument.shape(), ", so the index ", letter, " of ",
                   expression, " is both ", second.size_of(letter), " and ", first.size_of(letter),
                   ". Give it one size.");
        }
    }
}

// A block of scales runs along one index in each direction, so there must be no choice of index.
void require_plain_blocks(const char* call, const Expression& expression, bool blocks_b) {
    const std::string_view letters = expression.b.text();
    if (std::ranges::count_if(letters, [&](char letter) { return !expression.d.has(letter); }) > 1) {
        refuse(call, "expr is ", expression, ", but scaled operands may have only one summed index. ",
               "Flatten the summed ones into one.");
    }
    if (blocks_b && std::ranges::count_if(letters, [&](char letter) { return !expression.a.has(letter); }) > 1) {
        refuse(call, "expr is ", expression, ", but with blocks of many rows b may have only one index that a lacks. ",
               "Flatten those into one, or use recipe=(1, 1, 128).");
    }
}

// An einsum's scales have their operand's dimensions, in any order. checked_operand() later sees them as matrices.
void require_scales(const Expression& expression, const Labelled& operand, const std::optional<Tensor>& given,
                    ScaleBlock block, const Outputs& outputs) {
    const Argument& values = operand.argument;
    const Argument scales = values.scales(given);
    scales.require(operand.term.rank, form_of(operand.term).data(), kScaleTypes, values);
    if (block.spans_an_extent()) {
        scales.require_dtype({DType::kFP32}, "Scales that span a whole dimension cannot be packed.");
    }

    std::array<std::int64_t, Tensor::kMaxRank> sizes = values.tensor().shape;
    for (int dimension = 0; dimension < operand.term.rank; ++dimension) {
        const char letter = operand.term.letters[dimension];
        if (!expression.d.has(letter)) {
            sizes[dimension] = block.scale_columns(sizes[dimension], *given);
        } else if (expression.a.has(letter) != expression.b.has(letter)) {
            sizes[dimension] = block.scale_rows(sizes[dimension]);
        }
    }
    const List needed{std::span(sizes).first(operand.term.rank)};
    if (!scales.has_shape(needed)) {
        refuse(values.call(), values.name(), "'s scales have shape ", scales.shape(), ", but ", values.name(), " is ",
               values.shape(), " in ", block.rows == kWholeExtent ? "N" : concat(block.rows), "x",
               block.k == kWholeExtent ? "K" : concat(block.k), " blocks, which for ", expression, " needs ", needed,
               ". Pass one scale for each block, with the dimensions in the order of the data.");
    }
    outputs.input(scales);
}

// What a recipe's blocks may span. Those of a keep to one row, since its rows may be several indices.
Extents extents_of(const Labelled& b, const Expression& expression) {
    Extents extents{1, 1, 1};
    for (const char letter : b.term.text()) {
        if (!expression.d.has(letter)) {
            extents.k = b.size_of(letter);
        } else if (!expression.a.has(letter)) {
            extents.n = b.size_of(letter);
        }
    }
    return extents;
}

}  // namespace

EinsumFacts check_einsum(const GemmCall& call, const Expression& expression, const GemmArguments& arguments) {
    const Labelled a{{call.name, "a", arguments.a}, expression.a};
    const Labelled b{{call.name, "b", arguments.b}, expression.b};
    const Labelled d{{call.name, "d", arguments.d}, expression.d};
    for (const Labelled* tensor : {&a, &b, &d}) {
        tensor->argument.require_rank(tensor->term.rank, form_of(tensor->term).data());
    }
    require_types(call, arguments);
    require_same_sizes(expression, a, b);
    require_same_sizes(expression, a, d);
    require_same_sizes(expression, b, d);
    std::optional<Argument> c;
    if (arguments.c) {
        require_addend_fits(c.emplace(call.name, "c", *arguments.c), d.argument, form_of(d.term).data());
    }

    const bool scaled = call.inputs == Inputs::kFP8;
    const Granularity granularity =
        granularity_of(call.name, arguments.recipe, default_granularity(arguments), extents_of(b, expression));
    const EinsumFacts facts{.writes = d.argument.has_elements(),
                            .multiplies = a.argument.has_elements() && b.argument.has_elements(),
                            .blocks_b = scaled && granularity.b.rows != granularity.a.rows,
                            .granularity = granularity};
    if (scaled) {
        require_plain_blocks(call.name, expression, facts.blocks_b);
    }
    if (!facts.writes) {
        return facts;
    }
    const Outputs outputs = d.argument;
    d.argument.require_writable();
    if (c) {
        require_in_place_or_apart(*c, d.argument);
    }
    if (!facts.multiplies) {
        return facts;
    }
    outputs.input(a.argument);
    outputs.input(b.argument);
    if (scaled) {
        require_scales(expression, a, arguments.a_scales, granularity.a, outputs);
        require_scales(expression, b, arguments.b_scales, granularity.b, outputs);
    }
    return facts;
}

}  // namespace gemmsmith::ops
