// Stores a tile of a symmetric GEMM, and its mirror image unless it lies on the diagonal.
#pragma once

#include "kernels/sm90/gemm/swap_ab_epilogue.cuh"
#include "kernels/sm90/gemm/wide_epilogue.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config>
class SymmetricEpilogue {
public:
    DEVICE_INLINE SymmetricEpilogue(const GemmParams& params, int warp)
        : upright_(params, warp), mirror_(params, warp, params.layout.reduction_buffer) {}

    DEVICE_INLINE void store(Accumulator<config>& accumulator, const Tile& tile, u32 owned) {
        static_assert(config.tiling.m() == config.tiling.n() && !config.tiling.overlaps_epilogue);
        upright_.store(accumulator, tile, owned);
        if (uniform(tile.row == tile.column)) {
            return;
        }
        // The tile lies below the diagonal, so all its columns exist.
        const Tile image{.row = tile.column, .column = tile.row, .group = tile.group, .rows = config.tiling.n()};
        auto& transposed = reinterpret_cast<Accumulator<kMirrored>&>(accumulator);
        if constexpr (config.store == Store::kVectors) {
            mirror_.store_unchanged(transposed, image, owned);  // the upright store has applied alpha in place
        } else {
            mirror_.store(transposed, image, owned);
        }
    }

    DEVICE_INLINE void finish() const { upright_.finish(); }

private:
    static constexpr GemmConfig kMirrored = config.mirrored();

    WideEpilogue<config> upright_;
    SwapABEpilogue<kMirrored> mirror_;
};

}  // namespace gemmsmith::sm90
