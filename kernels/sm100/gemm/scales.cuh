// How scales reach a stage. One warp copies a word for each row with cp.async, as far ahead as there are stages, so the
// scales may have any strides and no kernel has to transpose them first. A second warp prepares them once they have
// landed. Lane l of both takes rows l, l + 32 and so on.
#pragma once

#include "kernels/common/ue8m0.h"
#include "kernels/ptx/convert.cuh"
#include "kernels/ptx/staging.cuh"
#include "kernels/sm100/gemm/pipeline.cuh"

namespace gemmsmith::sm100 {

// The place of a lane's word `i` among an operand's scales in a stage.
template <bool kUe8m0>
DEVICE_INLINE u32 scale_address(const u32* words, int i) {
    const int lane = lane_index();
    return shared_address(words) + 4 * (kUe8m0 ? i / 4 * kAtomRows + 4 * lane + i % 4 : 32 * i + lane);
}

// A row past the last gets the scale of that one. It only reaches results that are never stored.
struct ScaleSource {
    const OperandParams& operand;
    int group;
    int first_row;
    int last_row;

    template <int kWords, bool kUe8m0>
    DEVICE_INLINE void copy(const u32* to, int block) const {
        const MatrixView& scales = operand.scales;
        const u8* column = scales.at(group, 0, block >> operand.scale_block_shift);
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
            const int row = smaller(first_row + 32 * i + lane_index(), last_row) >> operand.scale_row_shift;
            ptx::copy_word_async(scale_address<kUe8m0>(to, i),
                                 column + (operand.shuffled_scales ? shuffled_row(row) : row) * scales.row_stride);
        }
    }
};

template <const GemmConfig& config>
constexpr int kAScalesOfLane = ceil_div(config.tiling.m, 32);

template <const GemmConfig& config>
DEVICE_INLINE void load_scales(const GemmParams& params) {
    Shared<config>& shared = shared_of<config>();
    RingPosition<config.stages()> stage;
    ptx::pdl_wait();
    for_each_tile<config, true>([&](const Tile& tile) {
        const ScaleSource a{params.a, tile.group, tile.row, tile.row + tile.rows - 1};
        const ScaleSource b{params.b, tile.group, tile.column, params.schedule.n - 1};
#pragma unroll 1
        for (int block = tile.first_block; block < tile.first_block + tile.blocks; ++block, stage.advance()) {
            const auto& scales = shared.scales[stage.slot];
            stage.wait_until_emptied(shared.stages[stage.slot].empty);
            a.copy<kAScalesOfLane<config>, !config.promotes()>(scales.a, block);
            if (config.loop == MainLoop::kPromoted && params.has_one_b_scale) {
                b.copy<1, false>(scales.b, block);
            } else {
                b.copy<kTileColumns / 32, config.block_scaled()>(scales.b, block);
            }
            shared.stages[stage.slot].copied.here().arrive_after_copies();
        }
    });
    ptx::wait_for_all_copies();
}

constexpr u32 kUnitScales = 0x7f7f7f7f;

// Leaves the scale of MMA `i` of the block in byte `i` of each word. A word of 128-wide scales holds four blocks, so
// one of its bytes is repeated. A byte past K may hold NaN, which would spoil the zeros there, so it gives way to the
// first.
template <int kWords>
DEVICE_INLINE void select_scale_bytes(const u32* words, const OperandParams& operand, int block, int k) {
    const int steps = smaller(ceil_div(k - block * kScaleBlock, kMxScaleBlock), kBlockSteps);
    const u32 selector =
        operand.scale_block_shift > 0 ? block % kScalesPerWord * 0x1111 : 0x3210 & ((1 << 4 * steps) - 1);
#pragma unroll
    for (int first = 0; first < kWords; first += 4) {
        const u32 address = scale_address<true>(words, first);
        u32 selected[4] = {kUnitScales, kUnitScales, kUnitScales, kUnitScales};
        if constexpr (kWords >= 4) {
            const uint4 loaded = ptx::load_shared_128(address);
            memcpy(selected, &loaded, sizeof(selected));
        } else {
            unrolled<kWords>([&](auto i) { selected[i] = ptx::load_shared_32(address + 4 * i); });
        }
        unrolled<4>([&](auto i) { selected[i] = ptx::permute_bytes(selected[i], 0, selector); });
        ptx::store_shared_words(address, selected);
    }
}

// Where b has one FP32 scale for the tile, this halves the consumers' multiplications.
template <int kWords>
DEVICE_INLINE void multiply_scales(const u32* a, const u32* b) {
    float b_scale = 0;
    float a_scales[kWords];
    ptx::load_shared<1>(&b_scale, scale_address<false>(b, 0));
    unrolled<kWords>([&](auto i) { ptx::load_shared<1>(&a_scales[i], scale_address<false>(a, i)); });
    unrolled<kWords>([&](auto i) { ptx::store_shared(scale_address<false>(a, i), a_scales[i] * b_scale); });
}

template <const GemmConfig& config>
DEVICE_INLINE void prepare_scales(const GemmParams& params) {
    Shared<config>& shared = shared_of<config>();
    if constexpr (config.loop == MainLoop::kMixed) {
        ptx::store_shared_words(scale_address<true>(shared.unit_scales, 0),
                                {kUnitScales, kUnitScales, kUnitScales, kUnitScales});
    }
    RingPosition<config.stages()> stage;
    for_each_tile<config, true>([&](const Tile& tile) {
#pragma unroll 1
        for (int block = tile.first_block; block < tile.first_block + tile.blocks; ++block, stage.advance()) {
            const auto& scales = shared.scales[stage.slot];
            const auto& barriers = shared.stages[stage.slot];
            stage.wait_until_filled(barriers.copied);
            if constexpr (config.block_scaled()) {
                if constexpr (!config.promotes()) {
                    select_scale_bytes<kAScalesOfLane<config>>(scales.a, params.a, block, params.k);
                }
                select_scale_bytes<kTileColumns / 32>(scales.b, params.b, block, params.k);
                ptx::fence_proxy_async();
            } else if (params.has_one_b_scale) {
                multiply_scales<kAScalesOfLane<config>>(scales.a, scales.b);
            }
            __syncwarp();
            if constexpr (config.promotes()) {
                barriers.prepared.here().arrive_once();
            }
            if constexpr (config.block_scaled()) {
                barriers.full.template in_leader<config.tiling.ctas>().arrive_in_cluster_if(lane_index() == 0);
            }
        }
    });
}

}  // namespace gemmsmith::sm100
