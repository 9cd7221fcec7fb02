// The thread that fills the stages with tiles of a and b, by TMA. Elements past K or past the edge arrive as zeros.
#pragma once

#include "kernels/sm100/gemm/pipeline.cuh"

namespace gemmsmith::sm100 {

// Where this CTA's kRows rows of an operand come from.
template <const GemmConfig& config, int kRows>
struct TileSource {
    const TensorMap& map;
    const OperandParams& operand;
    int row;
    int group;

    DEVICE_INLINE void load(u32 to, int k, ptx::Barrier full) const {
        const auto load_box = [&](u32 box, int x, int y) {
            const ptx::BoxOrigin at{x, y, operand.grouped ? group : 0};
            if constexpr (config.tiling.ctas == 1) {
                ptx::tma_load(box, map, at, full, operand.policy);
            } else {
                ptx::tma_load_in_pair(box, map, at, full, operand.policy);
            }
        };
        if (config.scaled() || !operand.transposed) {
            load_box(to, k, row);
        } else {
#pragma unroll
            for (int first = 0; first < kRows; first += kBoxRows) {
                load_box(to + first * kBlockBytes, row + first, k);
            }
        }
    }
};

template <const GemmConfig& config>
DEVICE_INLINE void load_tiles(const GemmParams& params) {
    constexpr Tiling kTiling = config.tiling;
    Shared<config>& shared = shared_of<config>();
    const int rank = rank_in_pair<config>();
    if (params.k_groups == nullptr) {
        ptx::prefetch_map(params.a_map);
        ptx::prefetch_map(params.b_map);
    }
    ptx::pdl_wait_then_trigger(params.pdl_trigger);

    RingPosition<config.stages()> stage;
    for_each_tile<config, false>([&](const Tile& tile) {
        const KGroup* k_group = params.k_groups == nullptr ? nullptr : params.k_groups + tile.group;
        if (k_group != nullptr) {
            ptx::acquire_map(k_group->a);
            ptx::acquire_map(k_group->b);
        }
        const TileSource<config, kTiling.loaded_rows()> a{k_group != nullptr ? k_group->a : params.a_map, params.a,
                                                          tile.row + rank * kTiling.loaded_rows(), tile.group};
        const TileSource<config, kTileColumns> b{k_group != nullptr ? k_group->b : params.b_map, params.b, tile.column,
                                                 tile.group};
        const int first = k_group != nullptr ? 0 : tile.first_block;  // a group's maps start where it does
#pragma unroll 1
        for (int block = first; block < first + tile.blocks; ++block, stage.advance()) {
            const auto& barriers = shared.stages[stage.slot];
            stage.wait_until_emptied(barriers.empty);
            if (rank == 0) {
                barriers.full.here().arrive_expecting(params.stage_bytes);
            }
            const ptx::Barrier full = barriers.full.template in_leader<kTiling.ctas>();
            b.load(shared_address(shared.tiles[stage.slot].b), block * config.block_elements(), full);
            a.load(shared_address(shared.tiles[stage.slot].a), block * config.block_elements(), full);
        }
    });

    // The CTA must not exit while a commit is on its way to one of its barriers.
#pragma unroll 1
    for (int i = 0; i < config.stages(); ++i, stage.advance()) {
        stage.wait_until_emptied(shared.stages[stage.slot].empty);
    }
}

}  // namespace gemmsmith::sm100
