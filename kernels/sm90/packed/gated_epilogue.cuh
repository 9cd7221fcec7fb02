// The fused gate of an MLP or an expert (Swiglu in src/core/problems/gemm.h). A tile is 128 gate columns and their ups,
// which give one block of d for each row. All the consumer warps hold a part of that block, so they meet in shared
// memory: 32 rows at a time are transposed into it as BF16, and eight lanes then finish each row.
#pragma once

#include "kernels/sm90/packed/gated_row.cuh"
#include "kernels/sm90/packed/main_loop.cuh"

namespace gemmsmith::sm90::packed {

template <const Config& config>
class GatedEpilogue {
public:
    DEVICE_INLINE GatedEpilogue(const GemmParams& params, const Tile& tile, int warp)
        : params_(params), tile_(tile), warp_(warp), buffer_(shared_base() + params.layout.staging) {}

    DEVICE_INLINE void store(const Accumulator<config>& accumulator, u32 /*owned*/) const {
        u32 pairs[Accumulator<config>::kCount / 2];
#pragma unroll
        for (int i = 0; i < Accumulator<config>::kCount / 2; ++i) {
            pairs[i] = ptx::pack_pair<DType::kBF16>(accumulator.values[2 * i], accumulator.values[2 * i + 1]);
        }
        const int rows = tile_.column < params_.schedule.n ? tile_.rows : 0;
#pragma unroll 1
        for (int first = 0; first < rows; first += kGatedRowsAtOnce) {
            const int row = first + static_cast<int>(threadIdx.x) / kBlockLanes;
            const float* weights = params_.gate.row_weights;
            const u32 weight = weights == nullptr ? __float_as_uint(1)
                                                  : ptx::load_global_32(weights + tile_.row + smaller(row, rows - 1));
            ptx::sync_at_barrier<kThreads>(1);
            unrolled<kEpiTilesAtOnce>([&](auto epi_tile) { write(pairs + 4 * epi_tile, epi_tile); });
            ptx::sync_at_barrier<kThreads>(1);
            // Moving the later rows down keeps this loop rolled, and the gate functions' code is long.
#pragma unroll
            for (int i = 4 * kEpiTilesAtOnce; i < Accumulator<config>::kCount / 2; ++i) {
                pairs[i - 4 * kEpiTilesAtOnce] = pairs[i];
            }
            if (first + 4 * warp_ < rows) {
                finish_row(row, row < rows, __uint_as_float(weight));
            }
        }
    }

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr int kThreads = 32 * kTiling.consumer_warps();
    static constexpr int kEpiTilesAtOnce = smaller(kTiling.epi_tiles(), kGatedRowsAtOnce / kTiling.epi_tile_rows());
    static_assert(kTiling.n() == kGatedColumns && kThreads == kGatedRowsAtOnce * kBlockLanes && kTiling.subtiles == 2);

    // Warp w has 16 columns of d. Of each row it writes four vectors: the gates of eight of them, and the ups.
    [[nodiscard]] DEVICE_INLINE u32 vector_at(int row, int warp, bool is_up, int half) const {
        return buffer_ + 2 * kGatedColumns * row + 128 * (2 * is_up + half) + 16 * (warp ^ row % 8);
    }

    DEVICE_INLINE void write(const u32* pairs, int epi_tile) const {
        const int matrix = lane_index() / 8;
        const bool interleaved = config.epilogue.gate == Gate::kInterleavedSwiglu;
        ptx::store_matrices_transposed(
            vector_at(8 * epi_tile + lane_index() % 8, warp_, (interleaved ? matrix % 2 : matrix / 2) != 0,
                      interleaved ? matrix / 2 : matrix % 2),
            {pairs[0], pairs[1], pairs[2], pairs[3]});
    }

    DEVICE_INLINE void finish_row(int row, bool exists, float weight) const {
        const GateParams& gate = params_.gate;
        const int lane = lane_index() % kBlockLanes;
        Bf16Run gates;
        Bf16Run ups;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            gates.vectors[half] = ptx::load_shared_128(vector_at(row % kGatedRowsAtOnce, lane, false, half));
            ups.vectors[half] = ptx::load_shared_128(vector_at(row % kGatedRowsAtOnce, lane, true, half));
        }
        u32 codes[4];
        const float scale = quantize_gated(gates, ups, gate.function, weight, gate.ue8m0, codes);
        if (exists) {
            ptx::store_global_128(params_.output.d_row(0, tile_.row + row) + tile_.column / 2 + kLaneValues * lane,
                                  {codes[0], codes[1], codes[2], codes[3]});
            ptx::store_element_if<DType::kFP32>(lane == 0,
                                                gate.scales.at(tile_.row + row, tile_.column / kGatedColumns), scale);
        }
        __syncwarp();
    }

    const GemmParams& params_;
    const Tile& tile_;
    int warp_;
    u32 buffer_;
};

}  // namespace gemmsmith::sm90::packed
