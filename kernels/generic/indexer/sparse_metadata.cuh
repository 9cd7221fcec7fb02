// Writes the metadata of sparse logits (kernels/common/indexer/sparse.h), with a thread for each word.
#pragma once

#include "kernels/common/indexer/sparse.h"
#include "kernels/generic/indexer/work_range.cuh"
#include "kernels/generic/step_params.h"
#include "kernels/ptx/control.cuh"

namespace gemmsmith::generic::indexer {

DEVICE_INLINE void resolve_sparse_blocks(const StepParams<SparseResolution>& params) {
    const SparseResolution& step = params.step;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    const auto stride = static_cast<int>(gridDim.x * blockDim.x);
    for (auto index = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x); index < step.words(); index += stride) {
        step.metadata[index] = step.word(index, GlobalLoad<>{});
    }
}

}  // namespace gemmsmith::generic::indexer
