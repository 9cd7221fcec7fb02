// Quantises a matrix with a row for each slot, in either form or both. It gathers tokens in its loads, so no copy of
// them is made in BF16.
#pragma once

#include "kernels/generic/moe_training/fragment.cuh"

namespace gemmsmith::generic::moe {

template <bool kVectors>
DEVICE_INLINE void quantize_slots(const StepParams<SlotQuantization>& params) {
    __shared__ TransposeScratch scratch;
    const SlotQuantization& step = params.step;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    visit_tiles<kVectors>(step.tiling, [&](const SlotTile<kVectors>& tile) {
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

}  // namespace gemmsmith::generic::moe
