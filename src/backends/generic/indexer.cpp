#include "backends/generic/indexer.h"

#include "backends/generic/step_kernel.h"

namespace gemmsmith::generic {
namespace {

constexpr StepKernel kResolve{.name = "sparse_mqa_logits_metadata",
                              .header = "indexer/sparse_metadata.cuh",
                              .function = "indexer::resolve_sparse_blocks",
                              .step = "SparseResolution",
                              .threads = SparseResolution::kThreads,
                              .ctas_per_sm = 4};

}  // namespace

void run(const SparseResolution& step, const launch::GpuCall& call) {
    launch_step({kResolve, step.words()}, step, call);
}

jit::KernelSource sparse_metadata_source() {
    return source_of(kResolve);
}

}  // namespace gemmsmith::generic
