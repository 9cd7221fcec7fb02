#include "ops/recipe.h"

#include "ops/argument.h"

namespace gemmsmith::ops {
namespace {

bool is_supported_for_a(std::int64_t rows, std::int64_t k) {
    return rows == 1 && k == kScaleBlock;
}

bool is_supported_for_b(std::int64_t rows, std::int64_t k) {
    return (rows == 1 || rows == kScaleRows) && k == kScaleBlock;
}

// What a message says between a recipe and the ones that would do.
const char* objection_to(std::int64_t k) {
    return k == kMxScaleBlock ? "), but blocks of 32 along K, as in FP4 and MXFP8, are not supported yet. It must be "
                              : "), but must be ";
}

}  // namespace

Granularity granularity_of(const char* call, const Recipe& recipe, Granularity fallback) {
    constexpr const char* kFix = ". Quantise a in 1x128 blocks, and b in 128x128 or 1x128 blocks.";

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
        if (!is_supported_for_a(m, k) || !is_supported_for_b(n, k)) {
            refuse(call, "recipe is (", m, ", ", n, ", ", k, objection_to(k), "(1, 128, 128) or (1, 1, 128)", kFix);
        }
        return {.b_rows = static_cast<int>(n)};
    }
    if (!recipe.a) {
        return fallback;
    }
    if (const auto [m, k] = *recipe.a; !is_supported_for_a(m, k)) {
        refuse(call, "recipe_a is (", m, ", ", k, objection_to(k), "(1, 128)", kFix);
    }
    const auto [n, k] = *recipe.b;
    if (!is_supported_for_b(n, k)) {
        refuse(call, "recipe_b is (", n, ", ", k, objection_to(k), "(128, 128) or (1, 128)", kFix);
    }
    return {.b_rows = static_cast<int>(n)};
}

}  // namespace gemmsmith::ops
