// What the indexers of all backends share on the host.
#pragma once

#include <bit>
#include <numeric>

#include "core/problems/indexer.h"
#include "kernels/common/indexer/params.h"
#include "kernels/common/indexer/schedule.h"
#include "launch/diagnostics.h"
#include "launch/launch.h"

namespace gemmsmith::generic {

// Queues the kernel that writes the metadata of sparse logits.
void run(const SparseResolution& step, const launch::GpuCall& call);
jit::KernelSource sparse_metadata_source();

inline WeightParams per_head_params(const Matrix& matrix) {
    return {.data = static_cast<const u8*>(matrix.data),
            .query_stride = matrix.row_stride * bytes_of(matrix.dtype),
            .head_stride = matrix.column_stride * bytes_of(matrix.dtype),
            .type = matrix.dtype};
}

inline IndexerCommonParams bind_indexer(const IndexerProblem& problem, const launch::LoopingGrid& grid) {
    IndexerCommonParams params{.windows = problem.windows,
                               .weights = per_head_params(problem.weights),
                               .logits = {.data = static_cast<u8*>(problem.logits.data),
                                          .stride = problem.logits.row_stride * bytes_of(problem.logits.dtype),
                                          .columns = problem.columns,
                                          .compressed = problem.compressed,
                                          .cleans = problem.cleans},
                               .heads = problem.heads,
                               .head_size = problem.head_size,
                               .ctas_reciprocal = ~u64{0} / grid.ctas,
                               .pdl_trigger = grid.pdl_trigger};
    if (const auto* flat = std::get_if<FlatKeys>(&problem.keys)) {
        params.key_scales = static_cast<const u8*>(flat->scales.data);
        params.key_scale_stride = 4 * flat->scales.column_stride;
    } else {
        const auto& pages = std::get<Pages>(problem.keys);
        params.pages = {.data = static_cast<const u8*>(pages.data),
                        .stride = pages.stride,
                        .table = static_cast<const u8*>(pages.table.data),
                        .table_request_stride = 4 * pages.table.row_stride,
                        .table_entry_stride = 4 * pages.table.column_stride,
                        .count = pages.count,
                        .size = pages.size,
                        .box_shift = std::countr_zero(static_cast<unsigned>(std::gcd(pages.size, kTileKeys)))};
    }
    return params;
}

// Launches the kernel of `config`, and prints the launch under GEMMSMITH_LOG.
void launch_indexer(const IndexerProblem& problem, const launch::GpuCall& call, const auto& config, int stages,
                    const cuda::LaunchShape& shape, const auto& params) {
    static const bool logs = launch::is_logging();
    if (logs) [[unlikely]] {
        const launch::LoadedKernel& loaded = launch::kernel_for(config, call.device());
        launch::log_once(concat("gemmsmith: ", problem.call, " for ", problem.heads, " heads of ", problem.head_size,
                                " on ", problem.device, "\n  kernel    ", loaded.kernel.name(), "\n  stages    ",
                                stages, "\n  launch    ", shape, "\n  cache     ", loaded.cache_file, "\n"));
    }
    call.launch(config, shape, params);
}

}  // namespace gemmsmith::generic
