// The tilings that the catalogue is made of. bench/sweep.py shows which earn their place.
#pragma once

#include <array>

#include "kernels/sm90/gemm/config.h"

namespace gemmsmith::plan {

// One warpgroup for 64 rows of b. Two blocks fit on an SM.
constexpr Tiling swap_ab(int m, int partials) {
    return {.family = Family::kSwapAB, .width = m, .partials = partials, .unroll = partials, .max_ctas_per_sm = 2};
}

// A warpgroup for each 64 rows of b. Its height fits a few hundred rows of a more closely than a multiple of 64 does.
constexpr Tiling swap_ab_tall(int m, int n) {
    return {.family = Family::kSwapAB, .warpgroups = n / kMmaRows, .width = m};
}

// One warpgroup for 64 rows of a. Two blocks fit on an SM.
constexpr Tiling low(int n, int unroll) {
    return {.width = n, .partials = unroll > 1 ? 2 : 1, .unroll = unroll, .max_ctas_per_sm = 2};
}

// A warpgroup for each 64 rows of a.
constexpr Tiling tall(int m, int n, int unroll = 1) {
    return {.warpgroups = m / kMmaRows, .width = n, .partials = unroll > 1 ? 2 : 1, .unroll = unroll};
}

// Two warpgroups with two pieces each.
constexpr Tiling doubled(int m, int n) {
    return {.warpgroups = 2, .left_parts = m / 128, .right_parts = 256 / m, .width = n * m / 256};
}

constexpr Tiling deferring(Tiling tiling) {
    tiling.overlaps_epilogue = true;
    return tiling;
}

constexpr Tiling rotating(Tiling tiling) {
    tiling.rotated = true;
    return deferring(tiling);
}

// Skinny, for FP4 weights, whose expansion needs several warpgroups on an SM to keep up with the memory.
constexpr Tiling swap_ab_fp4(int m, int n, int max_ctas_per_sm) {
    return {.family = Family::kSwapAB, .warpgroups = n / kMmaRows, .width = m, .max_ctas_per_sm = max_ctas_per_sm};
}

constexpr Tiling expanding(Tiling tiling) {
    tiling.dequant_warpgroups = 1;
    return tiling;
}

// clang-format off
// FP8 with 128 x 128 blocks of b. A tiling that defers its store cannot split K, so some are here in both forms.
constexpr std::array kScaledTilings = {
    swap_ab(8, 2), swap_ab(16, 2), swap_ab(32, 2), swap_ab(48, 2),
    low(32, 4), low(48, 4), low(64, 4), low(96, 2),
    tall(128, 64, 4), tall(128, 80, 4), tall(128, 96, 4), tall(128, 112, 4), tall(128, 128, 4), tall(192, 96),
    deferring(tall(128, 160)), deferring(tall(128, 192)),
    deferring(tall(192, 96)), deferring(tall(192, 112)), deferring(tall(192, 128)),
    deferring(doubled(128, 224)), rotating(doubled(128, 256)),
};

constexpr std::array kScaledGroupTilings = {
    swap_ab(16, 2), swap_ab(32, 2), low(64, 4), low(128, 2),
    deferring(tall(128, 128, 4)), deferring(tall(128, 192)), deferring(tall(192, 128)), rotating(doubled(128, 256)),
};

// FP8 with a scale for each row of b, whose registers rule out the widest pieces.
constexpr std::array kRowScaledTilings = {
    low(64, 2), low(96, 1), tall(128, 96, 2), tall(128, 128), deferring(tall(128, 160)),
    doubled(256, 96), deferring(doubled(256, 96)), deferring(doubled(256, 112)), doubled(256, 128),
};

// FP4 weights. An expander needs packed scales.
constexpr std::array kFp4Tilings = {
    swap_ab_fp4(8, 64, 2), swap_ab_fp4(8, 128, 2), swap_ab_fp4(16, 64, 2), swap_ab_fp4(16, 128, 2), swap_ab_fp4(16, 192, 1),
    swap_ab_fp4(24, 128, 2), swap_ab_fp4(32, 128, 2), swap_ab_fp4(32, 192, 1), swap_ab_fp4(64, 64, 2), swap_ab_fp4(64, 192, 1),
    expanding(tall(128, 128)), expanding(deferring(tall(128, 128))),
    expanding(deferring(doubled(256, 112))), expanding(deferring(doubled(256, 128))),
};

// BF16, FP16 and TF32.
constexpr std::array kPlainTilings = {
    swap_ab(8, 1), swap_ab(16, 1), swap_ab(32, 1), swap_ab(48, 1), low(64, 1), low(128, 1),
    swap_ab_tall(80, 128), swap_ab_tall(144, 128), swap_ab_tall(160, 128),
    tall(128, 48), tall(128, 64), tall(128, 96), tall(128, 112), tall(128, 128), tall(128, 144), tall(128, 176),
    tall(128, 192), tall(128, 224), tall(192, 128), tall(192, 192),
    deferring(tall(128, 192)), deferring(tall(128, 256)), deferring(tall(192, 176)),
};

constexpr std::array kPlainGroupTilings = {
    swap_ab(16, 1), swap_ab(32, 1), low(128, 1), tall(128, 128), deferring(tall(128, 256)), tall(192, 192),
};

// These leave registers for a second set of sums.
constexpr std::array kSummedTilings = {swap_ab(16, 1), swap_ab(32, 1), low(32, 1), low(64, 1), low(128, 1), tall(128, 128)};

constexpr std::array kSymmetricTilings = {low(64, 1), tall(128, 128), tall(192, 192)};
// clang-format on

}  // namespace gemmsmith::plan
