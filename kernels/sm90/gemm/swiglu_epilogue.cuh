// The fused gate of an MLP or an expert (Swiglu in src/core/problems/gemm.h). A tile's two MMA subtiles are 128 gate
// columns and the matching 128 up columns. So each thread holds both for its columns of d, and four lanes hold all the
// values that share a scale of d.
#pragma once

#include "kernels/ptx/quantize.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/gemm/accumulator.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace gemmsmith::sm90 {

// Loads a tile of b as two TMA boxes, gate and up. With multicast, each CTA loads one. TMA undoes any interleaving.
template <int kOffset>
struct GateUpSource {
    static constexpr int bytes = kSwigluTileColumns * kBlockBytes;
    static constexpr bool is_edge = false;

    DEVICE_INLINE GateUpSource(const GemmParams& params, const Tile& tile)
        : params_(params), row_(tile.column / 2), up_rows_(params.schedule.n / 2), matrix_(tile.group) {
        if (params.swiglu.interleaved) {
            matrix_ = tile.group * (up_rows_ / kInterleavedRun) + row_ / kInterleavedRun;
            row_ = 0;
            up_rows_ = kInterleavedRun;
        }
    }

    DEVICE_INLINE void prefetch(int k, bool multicasts) const {
        const int half = multicasts ? ptx::cluster_rank() : 0;
        ptx::tma_prefetch(params_.b, {k, row_ + half * up_rows_, matrix_}, params_.b_policy);
        if (!multicasts) {
            ptx::tma_prefetch(params_.b, {k, row_ + up_rows_, matrix_}, params_.b_policy);
        }
    }

    template <bool kMulticast>
    DEVICE_INLINE void load(u32 stage, auto from, ptx::Barrier full) const {
        if constexpr (kMulticast) {
            const int half = ptx::cluster_rank();
            ptx::tma_load_multicast(stage + kOffset + half * (bytes / 2), params_.b,
                                    {from.k, row_ + half * up_rows_, matrix_}, full, params_.b_policy);
        } else {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                ptx::tma_load(stage + kOffset + half * (bytes / 2), params_.b,
                              {from.k, row_ + half * up_rows_, matrix_}, full, params_.b_policy);
            }
        }
    }

private:
    const GemmParams& params_;
    int row_;
    int up_rows_;  // from a gate row to its up row
    int matrix_;
};

// The result has the same bits as a plain BF16 store followed by kernels/generic/moe/activate.cuh.
template <const GemmConfig& config>
class SwigluEpilogue {
public:
    DEVICE_INLINE SwigluEpilogue(const GemmParams& params, int warp)
        : params_(params),
          first_row_(first_left_row(kTiling, warp)),
          buffer_(shared_base() + params.layout.staging + warp * store_buffer_bytes(config)) {}

    DEVICE_INLINE void store(Accumulator<config>& accumulator, const Tile& tile, u32 /*owned*/) const {
        const int rows = uniform(tile.rows) - first_row_;
        if (rows <= 0) {
            return;
        }
        const int row = tile.row + first_row_;
        const int block = tile.column / kSwigluTileColumns;
        float weights[2] = {1, 1};
#pragma unroll
        for (int half = 0; half < 2 && config.schedule == Schedule::kRowGroups; ++half) {
            const float* weight = params_.swiglu.row_weights + row + smaller(lane_index() / 4 + 8 * half, rows - 1);
            weights[half] = __uint_as_float(ptx::load_global_32(weight));
        }
        float h[kValues];
        apply_gate(h, accumulator);
        __syncwarp();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int own_row = lane_index() / 4 + 8 * half;
            const float scale = stage_row(h + 2 * half, weights[half], own_row);
            ptx::store_element_if<DType::kFP32>(own_row < rows && lane_index() % 4 == 0,
                                                params_.swiglu.scale_at(row + own_row, block), scale);
        }
        __syncwarp();
        copy_rows(params_.output.d_row(0, row) + i64{block} * kScaleBlock, rows);
    }

    // Both subtiles are needed at once, so nothing is deferred to the next mainloop.
    template <int kSubtile>
    DEVICE_INLINE static void store_deferred(Accumulator<config>& /*accumulator*/) {}

    DEVICE_INLINE static void finish() {}

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr int kValues = kScaleBlock / 2;
    static_assert(kTiling.left_parts == 1 && kTiling.right_parts == 2 && kTiling.n() == kSwigluTileColumns);

    // Gate and up are rounded before the branch on the function. If its cases read the accumulators, ptxas would no
    // longer keep those out of their partial sums' register banks.
    DEVICE_INLINE void apply_gate(float (&h)[kValues], Accumulator<config>& accumulator) const {
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
            h[i] = __uint_as_float(ptx::pack_pair<DType::kBF16>(accumulator.subtile(0)[i], accumulator.subtile(1)[i]));
        }
        ptx::pin(h);
        with_gate_function(params_.swiglu.function, [&](const auto& apply) {
#pragma unroll
            for (float& value : h) {
                const u32 pair = __float_as_uint(value);
                value = apply(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
            }
        });
    }

    // Quantises one row into the staging buffer, and returns its scale. The thread has two of every eight columns of
    // the row, in two of every four elements of `h`.
    DEVICE_INLINE float stage_row(const float* h, float weight, int row) const {
        float values[kValues / 2];
#pragma unroll
        for (int i = 0; i < kValues / 2; ++i) {
            values[i] = h[i / 2 * 4 + i % 2] * weight;
        }
        u32 codes[kValues / 8];
        const float scale = ptx::quantize_block<4>(values, codes, params_.swiglu.ue8m0);
#pragma unroll
        for (int chunk = 0; chunk < kValues / 8; ++chunk) {
            const u32 to = chunk_address(row, chunk) + 2 * (lane_index() % 4);
            ptx::store_shared_16(to, static_cast<u16>(codes[chunk]));
            ptx::store_shared_16(to + 8, static_cast<u16>(codes[chunk] >> 16));
        }
        return scale;
    }

    DEVICE_INLINE void copy_rows(u8* to, int rows) const {
        const int chunk = lane_index() % 8;
#pragma unroll
        for (int first = 0; first < kWarpRows; first += 4) {
            const int row = first + lane_index() / 8;
            const uint4 codes = ptx::load_shared_128(chunk_address(row, chunk));
            if (row < rows) {
                ptx::store_global_128(to + row * params_.output.d_stride + 16 * chunk, codes);
            }
        }
    }

    [[nodiscard]] DEVICE_INLINE u32 chunk_address(int row, int chunk) const {
        return buffer_ + row * kBlockBytes + 16 * (chunk ^ row % 8);
    }

    const GemmParams& params_;
    int first_row_;
    u32 buffer_;
};

}  // namespace gemmsmith::sm90
