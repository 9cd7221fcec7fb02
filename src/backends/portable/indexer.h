// Plans and launches the portable indexer: the MX formats on every GPU, and other FP8 on those that have no kernel of
// their own.
#pragma once

#include <string_view>
#include <vector>

#include "core/problems/indexer.h"
#include "kernels/portable/indexer/config.h"
#include "launch/launch.h"

namespace gemmsmith::portable {

struct IndexerPlan {
    IndexerConfig config;
    IndexerLayout layout;
    int max_ctas_per_sm = 1;
};

// `generation` is the instruction set's, and `shared_bytes` the most that a CTA can have. `forced` replaces some of the
// planner's values (launch/fields.h), for sweeps.
IndexerPlan plan_indexer(const IndexerProblem& problem, int generation, int shared_bytes, std::string_view forced = {});

// Those for serving have heads of 128. A fallback needs only those of the MX formats.
std::vector<jit::KernelSource> indexer_kernels(int generation, bool serving_only, bool is_fallback);

jit::KernelSource source_of(const IndexerConfig& config);

void run_indexer(const IndexerProblem& problem, const launch::GpuCall& call);

}  // namespace gemmsmith::portable
