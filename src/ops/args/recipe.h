// A GEMM's `recipe` arguments, which name the scale blocks of its two operands.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "ops/args/operand.h"
#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

struct Granularity {
    ScaleBlock a;
    ScaleBlock b{.rows = kScaleRows};
};

// The blocks of a fixed size that a may have, and those that b may have.
constexpr std::array<ScaleBlock, 2> kRowBlocks = {{{1, kScaleBlock}, {1, kMxScaleBlock}}};
constexpr std::array<ScaleBlock, 6> kScaleBlocks = {{{kScaleRows, kScaleBlock},
                                                     {1, kScaleBlock},
                                                     {1, kMxScaleBlock},
                                                     {kMxScaleBlock, kMxScaleBlock},
                                                     {kMxScaleBlock, kScaleBlock},
                                                     {kScaleRows, kMxScaleBlock}}};

// The blocks of a call without a recipe. They follow from the scales' dtypes, never from their shapes.
Granularity default_granularity(const GemmArguments& arguments);

struct Extents {
    std::int64_t m;
    std::int64_t n;
    std::int64_t k;
};

// The block of a, or of b, that two sizes of a recipe name, if they name one.
std::optional<ScaleBlock> block_of(std::int64_t rows, std::int64_t k, bool is_b,
                                   const std::optional<Extents>& whole = {});

// Checks the recipe, and gives `fallback` if there is none. A call that passes its `extents` also takes blocks that
// span one of them.
Granularity granularity_of(const char* call, const Recipe& recipe, Granularity fallback,
                           std::optional<Extents> extents = {});

struct ScaledArgument {
    const Argument& values;
    Argument scales;                                             // from checked_scales()
    std::optional<std::array<std::int64_t, 2>> grouped_extents;  // as in ScaleRule
};

// Checks both operands of a quantised GEMM. If scales have the wrong shape, the message names a recipe that fits.
void set_operands(GemmProblem& problem, const ScaledArgument& a, const ScaledArgument& b, const Granularity& blocks,
                  const Outputs& outputs);

}  // namespace gemmsmith::ops
