#include "ops/args/recipe.h"

#include <algorithm>

namespace gemmsmith::ops {
namespace {

bool is_block_for_a(std::int64_t rows, std::int64_t k) {
    return rows == 1 && is_scale_block(rows, k);
}

ScaleBlock block_of(std::int64_t rows, std::int64_t k) {
    return {static_cast<int>(rows), static_cast<int>(k)};
}

// `named` if the scales fit it, or else the first `known` block that they fit.
std::optional<ScaleBlock> suggested_block(const ScaledArgument& operand, ScaleBlock named,
                                          std::span<const ScaleBlock> known) {
    const auto fitting = [&](std::span<const ScaleBlock> blocks) {
        return fitting_block(operand.values, operand.scales, {blocks, operand.grouped_extents});
    };
    return fitting({&named, 1}) ? named : fitting(known);
}

std::string suggest_recipe(std::optional<ScaleBlock> a, std::optional<ScaleBlock> b) {
    if (!a || !b) {
        return "";
    }
    return concat("They fit another recipe: pass ",
                  a->k == b->k ? concat("recipe=(1, ", b->rows, ", ", b->k, ").")
                               : concat("recipe_a=(1, ", a->k, ") and recipe_b=(", b->rows, ", ", b->k, ")."));
}

}  // namespace

bool is_scale_block(std::int64_t rows, std::int64_t k) {
    return std::ranges::any_of(kScaleBlocks, [&](ScaleBlock block) { return block.rows == rows && block.k == k; });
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

Granularity granularity_of(const char* call, const Recipe& recipe, Granularity fallback) {
    constexpr const char* kRule =
        "), but a block has 1 row of a, or 1, 32 or 128 rows of b, and 32 or 128 of K. "
        "Quantise in such blocks, as for ";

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
        if (!is_block_for_a(m, k) || !is_scale_block(n, k)) {
            refuse(call, "recipe is (", m, ", ", n, ", ", k, kRule, "(1, 128, 128), (1, 1, 128) or (1, 1, 32).");
        }
        return {block_of(m, k), block_of(n, k)};
    }
    if (!recipe.a) {
        return fallback;
    }
    const auto [m, a_k] = *recipe.a;
    const auto [n, b_k] = *recipe.b;
    if (!is_block_for_a(m, a_k)) {
        refuse(call, "recipe_a is (", m, ", ", a_k, kRule, "(1, 128) or (1, 32).");
    }
    if (!is_scale_block(n, b_k)) {
        refuse(call, "recipe_b is (", n, ", ", b_k, kRule, "(128, 128), (1, 128) or (1, 32).");
    }
    return {block_of(m, a_k), block_of(n, b_k)};
}

void set_operands(GemmProblem& problem, const ScaledArgument& a, const ScaledArgument& b, const Granularity& blocks,
                  const Outputs& outputs) {
    const auto advice = [&] {
        return suggest_recipe(suggested_block(a, blocks.a, kRowBlocks), suggested_block(b, blocks.b, kScaleBlocks));
    };
    // A std::function that holds a reference does not allocate.
    problem.a = checked_operand(a.values, a.scales, {{&blocks.a, 1}, a.grouped_extents, std::cref(advice)}, outputs);
    problem.b = checked_operand(b.values, b.scales, {{&blocks.b, 1}, b.grouped_extents, std::cref(advice)}, outputs);
}

}  // namespace gemmsmith::ops
