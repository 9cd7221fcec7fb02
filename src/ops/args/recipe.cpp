#include "ops/args/recipe.h"

#include <algorithm>

namespace gemmsmith::ops {
namespace {

// A size of the recipe, if it is one of the `fixed` sizes or the whole `extent`.
std::optional<int> block_size(std::int64_t size, std::initializer_list<int> fixed, const std::int64_t* extent) {
    if (std::ranges::find(fixed, size) != fixed.end()) {
        return static_cast<int>(size);
    }
    return extent != nullptr && size == *extent ? std::optional(kWholeExtent) : std::nullopt;
}

// `named` if the scales fit it, or else the first block that they fit: a `known` one, or one that spans K.
std::optional<ScaleBlock> suggested_block(const ScaledArgument& operand, ScaleBlock named,
                                          std::span<const ScaleBlock> known) {
    const auto fitting = [&](std::span<const ScaleBlock> blocks) {
        return fitting_block(operand.values, operand.scales, {blocks, operand.grouped_extents});
    };
    const std::optional<ScaleBlock> block = fitting({&named, 1}) ? named : fitting(known);
    return block || operand.grouped_extents ? block : fitting(std::array{kPerChannel, kPerTensor});
}

std::string suggest_recipe(const ScaledArgument& a, const ScaledArgument& b, const Granularity& named) {
    const std::optional<ScaleBlock> a_block = suggested_block(a, named.a, kRowBlocks);
    const std::optional<ScaleBlock> b_block = suggested_block(b, named.b, kScaleBlocks);
    if (!a_block || !b_block) {
        return "";
    }
    const auto [m, a_k] = a_block->sizes_in(a.values);
    const auto [n, b_k] = b_block->sizes_in(b.values);
    return concat("They fit another recipe: pass ",
                  a_k == b_k ? concat("recipe=(", m, ", ", n, ", ", b_k, ").")
                             : concat("recipe_a=(", m, ", ", a_k, ") and recipe_b=(", n, ", ", b_k, ")."));
}

}  // namespace

std::optional<ScaleBlock> block_of(std::int64_t rows, std::int64_t k, bool is_b, const std::optional<Extents>& whole) {
    const auto block_rows = is_b ? block_size(rows, {1, kMxScaleBlock, kScaleRows}, whole ? &whole->n : nullptr)
                                 : block_size(rows, {1}, whole ? &whole->m : nullptr);
    const auto block_k = block_size(k, {kMxScaleBlock, kScaleBlock}, whole ? &whole->k : nullptr);
    return block_rows && block_k ? std::optional(ScaleBlock{*block_rows, *block_k}) : std::nullopt;
}

Granularity default_granularity(const GemmArguments& arguments) {
    const auto block_for = [](const std::optional<Tensor>& scales, int rows) {
        if (scales && holds_bytes(*scales)) {
            return ScaleBlock{.k = kMxScaleBlock};
        }
        return ScaleBlock{.rows = holds_words(scales) ? 1 : rows};
    };
    return {block_for(arguments.a_scales, 1), block_for(arguments.b_scales, kScaleRows)};
}

Granularity granularity_of(const char* call, const Recipe& recipe, Granularity fallback,
                           std::optional<Extents> extents) {
    const auto rule = [&](const char* examples) {
        return concat("), but a block has 1 row of a, or 1, 32 or 128 rows of b, and 32 or 128 of K. ",
                      "Quantise in such blocks, as for ", examples, ".",
                      extents ? concat(" A size may also be the whole of its dimension, up to (", extents->m, ", ",
                                       extents->n, ", ", extents->k, ").")
                              : "");
    };
    if (recipe.both && (recipe.a || recipe.b)) {
        refuse(call, "recipe was given together with ", recipe.a ? "recipe_a" : "recipe_b",
               ". Give recipe, or both recipe_a and recipe_b, or none.");
    }
    if (recipe.a.has_value() != recipe.b.has_value()) {
        refuse(call, recipe.a ? "recipe_a was given without recipe_b" : "recipe_b was given without recipe_a",
               ". Give both, or recipe, or none.");
    }
    if (recipe.both) {
        const auto [m, n, k] = *recipe.both;
        const auto a = block_of(m, k, false, extents);
        const auto b = block_of(n, k, true, extents);
        if (!a || !b) {
            refuse(call, "recipe is (", m, ", ", n, ", ", k, rule("(1, 128, 128), (1, 1, 128) or (1, 1, 32)"));
        }
        return {*a, *b};
    }
    if (!recipe.a) {
        return fallback;
    }
    const auto [m, a_k] = *recipe.a;
    const auto [n, b_k] = *recipe.b;
    const auto a = block_of(m, a_k, false, extents);
    const auto b = block_of(n, b_k, true, extents);
    if (!a) {
        refuse(call, "recipe_a is (", m, ", ", a_k, rule("(1, 128) or (1, 32)"));
    }
    if (!b) {
        refuse(call, "recipe_b is (", n, ", ", b_k, rule("(128, 128), (1, 128) or (1, 32)"));
    }
    return {*a, *b};
}

void set_operands(GemmProblem& problem, const ScaledArgument& a, const ScaledArgument& b, const Granularity& blocks,
                  const Outputs& outputs) {
    const auto advice = [&] { return suggest_recipe(a, b, blocks); };
    // A std::function that holds a reference does not allocate.
    problem.a = checked_operand(a.values, a.scales, {{&blocks.a, 1}, a.grouped_extents, std::cref(advice)}, outputs);
    problem.b = checked_operand(b.values, b.scales, {{&blocks.b, 1}, b.grouped_extents, std::cref(advice)}, outputs);
}

}  // namespace gemmsmith::ops
