// The tilings that the catalogue is made of. bench/sweep.py shows which earn their place.
#pragma once

#include <array>

#include "kernels/sm90/gemm/config.h"

namespace gemmsmith::sm90 {

// Spells a Tiling as the size of its tile, m x n, and then what sets it apart. See Tiling for each field.
struct TilingBuilder : Tiling {
    template <typename Field>
    [[nodiscard]] constexpr TilingBuilder with(Field Tiling::*field, Field value) const {
        TilingBuilder copy = *this;
        copy.*field = value;
        return copy;
    }

    // Two warpgroups, with two MMA subtiles each: side by side for m = 128, and one above the other for m = 256.
    [[nodiscard]] constexpr TilingBuilder two_subtiles() const {
        const int left = m() / 128;
        return {{.warpgroups = 2, .left_parts = left, .right_parts = 2 / left, .width = n() * left / 2}};
    }
    [[nodiscard]] constexpr TilingBuilder unroll_k(int blocks) const {
        return with(&Tiling::unroll, blocks).with(&Tiling::partials, 2);
    }
    [[nodiscard]] constexpr TilingBuilder ctas_per_sm(int ctas) const { return with(&Tiling::max_ctas_per_sm, ctas); }
    [[nodiscard]] constexpr TilingBuilder overlap_epilogue() const { return with(&Tiling::overlaps_epilogue, true); }
    [[nodiscard]] constexpr TilingBuilder rotate_loop() const { return with(&Tiling::rotated, true); }
    [[nodiscard]] constexpr TilingBuilder stream_k() const { return with(&Tiling::streams_k, true); }
    [[nodiscard]] constexpr TilingBuilder dequant_warpgroup() const { return with(&Tiling::dequant_warpgroups, 1); }
};

// A consumer warpgroup for each 64 rows of a.
constexpr TilingBuilder wide(int m, int n) {
    return {{.warpgroups = m / kMmaRows, .width = n}};
}

// A consumer warpgroup for each 64 rows of b, so that m can be any multiple of 8.
constexpr TilingBuilder swap_ab(int m, int n) {
    return {{.family = Family::kSwapAB, .warpgroups = n / kMmaRows, .width = m}};
}

// clang-format off
// FP8 with 128 x 128 blocks of b. A tiling that overlaps its epilogue cannot split K, so some are here in both forms.
// With a whole SM's stages, tiles of 64 rows hide enough latency to do without split-K.
constexpr auto kScaledTilings = std::to_array<Tiling>({
    swap_ab(8, 64).unroll_k(2).ctas_per_sm(2), swap_ab(16, 64).unroll_k(2).ctas_per_sm(2),
    swap_ab(32, 64).unroll_k(2).ctas_per_sm(2), swap_ab(48, 64).unroll_k(2).ctas_per_sm(2),
    wide(64, 32).unroll_k(4).ctas_per_sm(2), wide(64, 48).unroll_k(4).ctas_per_sm(2),
    wide(64, 64).unroll_k(4).ctas_per_sm(2), wide(64, 96).unroll_k(2).ctas_per_sm(2),
    wide(64, 64).unroll_k(4), wide(64, 80).unroll_k(4),
    wide(128, 64).unroll_k(4), wide(128, 80).unroll_k(4), wide(128, 96).unroll_k(4), wide(128, 112).unroll_k(4),
    wide(128, 128).unroll_k(4), wide(192, 64).unroll_k(2), wide(192, 96),
    wide(128, 160).overlap_epilogue(), wide(128, 192).overlap_epilogue(),
    wide(192, 96).overlap_epilogue(), wide(192, 112).overlap_epilogue(), wide(192, 128).overlap_epilogue(),
    wide(128, 224).two_subtiles().overlap_epilogue(), wide(128, 256).two_subtiles().overlap_epilogue().rotate_loop(),
    wide(128, 256).two_subtiles().overlap_epilogue().rotate_loop().stream_k(),
});

constexpr auto kScaledGroupTilings = std::to_array<Tiling>({
    swap_ab(16, 64).unroll_k(2).ctas_per_sm(2), swap_ab(32, 64).unroll_k(2).ctas_per_sm(2),
    wide(64, 64).unroll_k(4).ctas_per_sm(2), wide(64, 128).unroll_k(2).ctas_per_sm(2),
    wide(128, 128).unroll_k(4).overlap_epilogue(), wide(128, 192).overlap_epilogue(), wide(192, 128).overlap_epilogue(),
    wide(128, 256).two_subtiles().overlap_epilogue().rotate_loop(),
});

// FP8 with a scale for each row of b. The registers for those rule out the widest MMA subtiles.
constexpr auto kRowScaledTilings = std::to_array<Tiling>({
    wide(64, 64).unroll_k(2).ctas_per_sm(2), wide(64, 96).ctas_per_sm(2),
    wide(128, 96).unroll_k(2), wide(128, 128), wide(128, 160).overlap_epilogue(),
    wide(256, 96).two_subtiles(), wide(256, 96).two_subtiles().overlap_epilogue(),
    wide(256, 112).two_subtiles().overlap_epilogue(), wide(256, 128).two_subtiles(),
});

// FP4 weights. Dequantising them in registers keeps up with memory only if an SM has several warpgroups.
constexpr auto kFp4Tilings = std::to_array<Tiling>({
    swap_ab(8, 64).ctas_per_sm(2), swap_ab(8, 128).ctas_per_sm(2),
    swap_ab(16, 64).ctas_per_sm(2), swap_ab(16, 128).ctas_per_sm(2), swap_ab(16, 192), swap_ab(24, 128).ctas_per_sm(2),
    swap_ab(32, 128).ctas_per_sm(2), swap_ab(32, 192), swap_ab(64, 64).ctas_per_sm(2), swap_ab(64, 192),
    wide(128, 128).dequant_warpgroup(), wide(128, 128).dequant_warpgroup().overlap_epilogue(),
    wide(256, 112).two_subtiles().dequant_warpgroup().overlap_epilogue(),
    wide(256, 128).two_subtiles().dequant_warpgroup().overlap_epilogue(),
});

// BF16, FP16 and TF32. The large swap-AB tiles fit a few hundred rows of a more closely than a multiple of 64 does.
constexpr auto kPlainTilings = std::to_array<Tiling>({
    swap_ab(8, 64).ctas_per_sm(2), swap_ab(16, 64).ctas_per_sm(2), swap_ab(32, 64).ctas_per_sm(2),
    swap_ab(48, 64).ctas_per_sm(2), wide(64, 64).ctas_per_sm(2), wide(64, 128).ctas_per_sm(2),
    swap_ab(80, 128), swap_ab(144, 128), swap_ab(160, 128),
    wide(128, 48), wide(128, 64), wide(128, 96), wide(128, 112), wide(128, 128), wide(128, 144), wide(128, 176),
    wide(128, 192), wide(128, 224), wide(192, 128), wide(192, 192),
    wide(128, 192).overlap_epilogue(), wide(128, 256).overlap_epilogue(), wide(192, 176).overlap_epilogue(),
    wide(128, 256).overlap_epilogue().stream_k(),
});

constexpr auto kPlainGroupTilings = std::to_array<Tiling>({
    swap_ab(16, 64).ctas_per_sm(2), swap_ab(32, 64).ctas_per_sm(2), wide(64, 128).ctas_per_sm(2),
    wide(128, 128), wide(128, 256).overlap_epilogue(), wide(192, 192),
});

// These leave registers for a second accumulator.
constexpr auto kSummedTilings = std::to_array<Tiling>({
    swap_ab(16, 64).ctas_per_sm(2), swap_ab(32, 64).ctas_per_sm(2),
    wide(64, 32).ctas_per_sm(2), wide(64, 64).ctas_per_sm(2), wide(64, 128).ctas_per_sm(2), wide(128, 128),
});

// With a prologue. Every CTA quantises all the rows, which beyond 8 costs more than a kernel that does it once.
constexpr Tiling kPrologueTiling = swap_ab(8, 64).unroll_k(2).ctas_per_sm(2);

constexpr Tiling kSlotTiling = swap_ab(8, 64).unroll_k(2).ctas_per_sm(4);

constexpr auto kSymmetricTilings = std::to_array<Tiling>({wide(64, 64).ctas_per_sm(2), wide(128, 128), wide(192, 192)});
// clang-format on

}  // namespace gemmsmith::sm90
