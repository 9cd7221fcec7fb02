#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

// The elements of an operand that share a scale.
struct ScaleBlock {
    int rows = 1;
    int k = kScaleBlock;

    bool operator==(const ScaleBlock&) const = default;
};

struct Granularity {
    ScaleBlock a;
    ScaleBlock b{.rows = kScaleRows};
};

// Every block that b may have. Those of one row are for a too.
constexpr std::array<ScaleBlock, 6> kScaleBlocks = {{{kScaleRows, kScaleBlock},
                                                     {1, kScaleBlock},
                                                     {1, kMxScaleBlock},
                                                     {kMxScaleBlock, kMxScaleBlock},
                                                     {kMxScaleBlock, kScaleBlock},
                                                     {kScaleRows, kMxScaleBlock}}};

bool is_scale_block(std::int64_t rows, std::int64_t k);

// What the scales' dtypes say when there is no recipe. Their shapes never count.
Granularity default_granularity(const GemmArguments& arguments);

// Checks how the recipe is spelled, and that it is supported. An empty one gives `fallback`.
Granularity granularity_of(const char* call, const Recipe& recipe, Granularity fallback);

// As a caller would pass it: "recipe=(1, 1, 32)".
std::string spelling_of(const Granularity& granularity);

}  // namespace gemmsmith::ops
