// Adds a 16-bit c to a wide tile (Store::kVectorsWithC). The tile of c follows the last block of K through the ring of
// stages, so TMA loads it while the mainloop runs, and it needs no registers and no shared memory of its own. It comes
// as TMA boxes of all the tile's rows by 64 columns, as many in a stage as fit.
#pragma once

#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/gemm/accumulator.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config>
class Residual {
public:
    // For the tile loader, after the tile's last block of K.
    DEVICE_INLINE static void load(const GemmParams& params, const Tile& tile, StageRing<config>& ring) {
        unrolled<config.c_stages()>([&](auto stage) {
            constexpr int kFirst = stage * kBoxesInStage;
            constexpr int kCount = smaller(kBoxesInStage, kBoxes - kFirst);
            ring.wait_until_empty();
#pragma unroll
            for (int box = 0; box < kCount; ++box) {
                ptx::tma_load(16 * ring.tiles() + box * kBoxBytes, params.c, origin_of(tile, kFirst + box), ring.full(),
                              params.output.policy);
            }
            ring.full().arrive_expecting(kCount * kBoxBytes);
            ring.advance();
        });
    }

    // All CTAs end their tiles at about the same time, and the stages are too few to hide that burst of reads from
    // memory. So every second one of the last blocks of K prefetches a box into L2.
    DEVICE_INLINE static void prefetch(const GemmParams& params, const Tile& tile, int blocks_left) {
        if (blocks_left % 2 == 1 && blocks_left / 2 < kBoxes) {
            ptx::tma_prefetch(params.c, origin_of(tile, kBoxes - 1 - blocks_left / 2));
        }
    }

    DEVICE_INLINE static void add(Accumulator<config>& accumulator, StageReader<config>& stages, float beta, int warp) {
        const int row = first_left_row(kTiling, warp) + lane_index() % 16;
        unrolled<config.c_stages()>([&](auto index) {
            constexpr int kFirst = index * kBoxesInStage * kResidualBoxColumns;
            constexpr int kEnd = smaller(kFirst + kBoxesInStage * kResidualBoxColumns, kTiling.n());
            const auto stage = stages.acquire();
            const u32 line = ptx::address_of_handle(stage.handle, shared_base()) + row * kBlockBytes;
#pragma unroll
            for (int column = kFirst; column < kEnd; column += 16) {
                const int chunk = column % kResidualBoxColumns / 8 + lane_index() / 16;
                const u32 from = line + (column - kFirst) / kResidualBoxColumns * kBoxBytes + 16 * (chunk ^ row % 8);
#pragma unroll
                for (int part = 0; part < kTiling.left_parts; ++part) {
                    add_columns(accumulator.values[part] + column / 2, from + part * kMmaRows * kBlockBytes, beta);
                }
            }
            ptx::fence_proxy_async();  // these reads come before TMA refills the stage
            stages.release(stage);
        });
    }

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr DType kType = config.epilogue.d;
    static constexpr int kBoxes = config.c_boxes();
    static constexpr int kBoxesInStage = ceil_div(kBoxes, config.c_stages());
    static constexpr int kBoxBytes = kTiling.m() * kBlockBytes;
    static_assert(kTiling.n() % 16 == 0 && kBoxesInStage * kBoxBytes <= StageLayout(config).tile_bytes);

    DEVICE_INLINE static ptx::BoxOrigin origin_of(const Tile& tile, int box) {
        return {tile.column + box * kResidualBoxColumns, tile.row, 0};
    }

    // For 16 columns of the warp's 16 rows. ldmatrix gives them in the accumulator's order.
    DEVICE_INLINE static void add_columns(float* values, u32 from, float beta) {
        u32 pairs[4];
        ptx::load_matrices(pairs, from);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float high =
                kType == DType::kBF16 ? __uint_as_float(pairs[i] & 0xffff0000) : ptx::to_float(pairs[i] >> 16, kType);
            values[2 * i] = with_residual(values[2 * i], ptx::to_float(pairs[i], kType), beta);
            values[2 * i + 1] = with_residual(values[2 * i + 1], high, beta);
        }
    }
};

}  // namespace gemmsmith::sm90
