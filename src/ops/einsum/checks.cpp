#include "ops/einsum/checks.h"

#include <algorithm>

#include "kernels/common/arithmetic.h"
#include "kernels/common/ue8m0.h"
#include "ops/args/gemm_parts.h"
#include "ops/args/overlap.h"
#include "ops/args/recipe.h"

namespace gemmsmith::ops {
namespace {

// A tensor with the letters of its dimensions.
struct Labelled {
    Argument argument;
    const Term& term;

    [[nodiscard]] std::int64_t size_of(char letter) const { return argument.tensor().shape[term.dimension_of(letter)]; }
};

bool has_elements(const Argument& argument) {
    return std::ranges::count(argument.shape().values, 0) == 0;
}

// The dtypes and devices of a GEMM, whose checks are given matrices of one element.
void require_types(const GemmCall& call, GemmArguments arguments) {
    for (Tensor* tensor : {&arguments.a, &arguments.b, &arguments.d}) {
        tensor->rank = 2;
        tensor->shape = {1, 1};
    }
    const auto [a, b, d] = checked_tensors(call, arguments, {.a = 2, .b = 2, .d = 2});
    for (const Argument& operand : {a, b}) {
        if (operand.pairs() != Pairs::kNone) {
            refuse(call.name, operand.name(), " has dtype ", operand.tensor().dtype,
                   ", which holds FP4, but an einsum takes only FP8. Use fp8_fp4_gemm_nt, or its masked form.");
        }
    }
}

void require_rank(const Argument& argument, const Term& term) {
    // Written as "[b, h, r]".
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
    argument.require_rank(term.rank, form.data());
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

void require_addend_fits(const Argument& c, const Labelled& output) {
    const Argument& d = output.argument;
    require_rank(c, output.term);
    c.require_device_of(d);
    c.require_dtype({d.tensor().dtype}, "Convert c to d's dtype.");
    if (!std::ranges::equal(c.shape().values, d.shape().values)) {
        refuse(c.call(), "c has shape ", c.shape(), ", but d has ", d.shape(), ". Pass a c of d's shape.");
    }
}

void require_in_place_or_apart(const Argument& c, const Argument& d) {
    c.require_addressable();
    const Tensor& addend = c.tensor();
    const Tensor& output = d.tensor();
    bool in_place = addend.data == output.data;
    for (int dimension = 0; dimension < output.rank; ++dimension) {
        in_place = in_place && (output.shape[dimension] == 1 || addend.strides[dimension] == output.strides[dimension]);
    }
    if (!in_place && overlap(addend, output)) {
        refuse(c.call(), "c (at ", addend.data, ", strides ", c.strides(), ") partly overlaps d (at ", output.data,
               ", strides ", d.strides(), "). Pass d itself to accumulate in place, or a c that lies apart from it.");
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

void require_scales(const Expression& expression, const Labelled& operand, const char* name,
                    const std::optional<Tensor>& given, ScaleBlock block, const Argument& d) {
    const Argument& values = operand.argument;
    if (!given) {
        refuse(values.call(), values.name(), " has no scales. Pass the FP8 data together with its float32 scales.");
    }
    const Argument scales(values.call(), name, *given);
    require_rank(scales, operand.term);
    scales.require_device_of(values);
    scales.require_dtype({DType::kFP32, DType::kInt32, DType::kUInt8, DType::kUE8M0});

    std::array<std::int64_t, Tensor::kMaxRank> sizes = values.tensor().shape;
    for (int dimension = 0; dimension < operand.term.rank; ++dimension) {
        const char letter = operand.term.letters[dimension];
        if (!expression.d.has(letter)) {
            sizes[dimension] = scales_along(sizes[dimension], *given, block);
        } else if (expression.a.has(letter) != expression.b.has(letter)) {
            sizes[dimension] = ceil_div(sizes[dimension], block.rows);
        }
    }
    const List needed{std::span(sizes).first(operand.term.rank)};
    if (!std::ranges::equal(scales.shape().values, needed.values)) {
        refuse(values.call(), values.name(), "'s scales have shape ", scales.shape(), ", but ", values.name(), " is ",
               values.shape(), " in ", block.rows, "x", block.k, " blocks, which for ", expression, " needs ", needed,
               ". Pass one scale for each block, with the dimensions in the order of the data.");
    }
    scales.require_addressable();
    d.require_apart_from(scales);
}

}  // namespace

std::int64_t scales_along(std::int64_t depth, const Tensor& scales, ScaleBlock block) {
    return ceil_div(depth, holds_words(scales) ? kScalesPerWord * block.k : block.k);
}

EinsumFacts check_einsum(const GemmCall& call, const Expression& expression, const GemmArguments& arguments) {
    const Labelled a{{call.name, "a", arguments.a}, expression.a};
    const Labelled b{{call.name, "b", arguments.b}, expression.b};
    const Labelled d{{call.name, "d", arguments.d}, expression.d};
    for (const Labelled* tensor : {&a, &b, &d}) {
        require_rank(tensor->argument, tensor->term);
    }
    require_types(call, arguments);
    require_same_sizes(expression, a, b);
    require_same_sizes(expression, a, d);
    require_same_sizes(expression, b, d);
    std::optional<Argument> c;
    if (arguments.c) {
        require_addend_fits(c.emplace(call.name, "c", *arguments.c), d);
    }

    const bool scaled = call.inputs == Inputs::kFP8;
    const Granularity granularity = granularity_of(call.name, arguments.recipe, default_granularity(arguments));
    const EinsumFacts facts{.writes = has_elements(d.argument),
                            .multiplies = has_elements(a.argument) && has_elements(b.argument),
                            .blocks_b = scaled && granularity.b.rows != granularity.a.rows,
                            .granularity = granularity};
    if (scaled) {
        require_plain_blocks(call.name, expression, facts.blocks_b);
    }
    if (!facts.writes) {
        return facts;
    }
    d.argument.require_addressable();
    d.argument.require_distinct_elements();
    if (c) {
        require_in_place_or_apart(*c, d.argument);
    }
    if (!facts.multiplies) {
        return facts;
    }
    for (const Labelled* operand : {&a, &b}) {
        operand->argument.require_addressable();
        d.argument.require_apart_from(operand->argument);
    }
    if (scaled) {
        require_scales(expression, a, "a's scale tensor", arguments.a_scales, granularity.a, d.argument);
        require_scales(expression, b, "b's scale tensor", arguments.b_scales, granularity.b, d.argument);
    }
    return facts;
}

}  // namespace gemmsmith::ops
