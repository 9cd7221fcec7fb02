// Quantises a matrix with a row for each slot, in either form or both. It gathers tokens in its loads, so no copy of
// them is made in BF16.
#pragma once

#include "kernels/generic/moe/gather.cuh"
#include "kernels/generic/moe_training/fragment.cuh"

namespace gemmsmith::generic::moe {

template <bool kVectors>
DEVICE_INLINE void quantize_slots(const StepParams<SlotQuantization>& params) {
    __shared__ TransposeScratch scratch;
    const SlotQuantization& step = params.step;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    // A narrow strip of the tokens stays in L2 for all their experts. For 8192 x 7168 and top 8 on an H200, both forms
    // take 396, 386, 415 and 561 us in strips of 1, 2, 4 and all tiles.
    constexpr u32 kStrip = 2;
    visit_tiles<kVectors, kStrip>(step.tiling, [&](const SlotTile<kVectors>& tile) {
        int source_row = tile.first_row() + tile.own_row();
        if (step.source_rows != nullptr && tile.has_row(tile.own_row())) {
            source_row = ptx::load_global(step.source_rows[source_row]);
        }
        Fragment fragment;
#pragma unroll
        for (int row = 0; row < kQuantizeRun; ++row) {
            tile.load(fragment[row], step.source, tile.from_owner(source_row, row), tile.first_column(), row);
        }
        tile.write(fragment, step.target, scratch);
    });
}

// For the plain form alone, which is the same in all of a token's rows: a warp reads and quantises a chunk of a token
// once, and copies it to them. The width is a multiple of kLaneColumns.
DEVICE_INLINE void scatter_tokens(const StepParams<SlotQuantization>& params) {
    const SlotQuantization& step = params.step;
    const Activations tokens{.values = step.source, .columns = step.tiling.columns};
    const Activations rows{{step.target.plain.codes, DType::kE4M3}, {step.target.plain.scales}, tokens.columns};
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    visit_chunks(step.tokens, tokens.columns, [&](int token, int chunk) {
        const auto row_of = [&](int choice) {
            return choice < step.top_k ? ptx::load_global(step.slot_rows[token * step.top_k + choice]) : -1;
        };
        const int column = chunk + kLaneColumns * lane_index();
        int row = row_of(lane_index());
        LaneActivations lane = load_token(tokens, token, column);
        float values[kLaneColumns];
        widen<DType::kBF16>(lane.vectors[0], values);
        widen<DType::kBF16>(lane.vectors[1], values + 8);
        lane = encode(values, rows);
#pragma unroll 1
        for (int first = 0; first < step.top_k; first += 32, row = row_of(first + lane_index())) {
#pragma unroll 1
            for (u32 lanes = __ballot_sync(kAllLanes, row >= 0); lanes != 0; lanes &= lanes - 1) {
                const int to = __shfl_sync(kAllLanes, row, WarpLanes::lowest_bit(lanes));
                store_values(lane, rows, to, column);
                store_scale(lane, rows, to, column);
            }
        }
    });
}

}  // namespace gemmsmith::generic::moe
