#include "ops/recipe.h"

#include "ops/argument.h"

namespace gemmsmith::ops {

Granularity granularity_of(const char* call, const Recipe& recipe) {
    constexpr Granularity kSupported;
    constexpr std::array<std::int64_t, 3> kBoth = {kSupported.a_rows, kSupported.b_rows, kScaleBlock};
    constexpr std::array<std::int64_t, 2> kA = {kSupported.a_rows, kScaleBlock};
    constexpr std::array<std::int64_t, 2> kB = {kSupported.b_rows, kScaleBlock};
    constexpr const char* kFix = ". Quantise a in 1x128 blocks and b in 128x128 blocks.";

    if (recipe.both && (recipe.a || recipe.b)) {
        refuse(call, "recipe was given together with ", recipe.a ? "recipe_a" : "recipe_b",
               ". Give recipe, or both recipe_a and recipe_b, or none.");
    }
    if (recipe.a.has_value() != recipe.b.has_value()) {
        refuse(call, recipe.a ? "recipe_a was given without recipe_b" : "recipe_b was given without recipe_a",
               ". Give both, or recipe, or none.");
    }
    if (recipe.both && *recipe.both != kBoth) {
        const auto [m, n, k] = *recipe.both;
        refuse(call, "recipe is (", m, ", ", n, ", ", k, "), but only (1, 128, 128) is supported", kFix);
    }
    if (recipe.a && *recipe.a != kA) {
        const auto [m, k] = *recipe.a;
        refuse(call, "recipe_a is (", m, ", ", k, "), but only (1, 128) is supported", kFix);
    }
    if (recipe.b && *recipe.b != kB) {
        const auto [n, k] = *recipe.b;
        refuse(call, "recipe_b is (", n, ", ", k, "), but only (128, 128) is supported", kFix);
    }
    return kSupported;
}

}  // namespace gemmsmith::ops
