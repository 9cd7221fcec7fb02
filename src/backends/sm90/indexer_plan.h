// The indexer's planner. Sizes other than a request's tokens do not enter, since only the device knows the lengths.
#pragma once

#include <string_view>
#include <vector>

#include "core/problems/indexer.h"
#include "jit/jit.h"
#include "kernels/portable/indexer/config.h"
#include "kernels/sm90/indexer/config.h"

namespace gemmsmith::plan {

struct IndexerRequest {
    KeySource source = KeySource::kFlat;
    DType logits = DType::kFP32;
    int heads = 1;
    int head_size = kHeadSizeStep;
    int tokens = 1;  // of a request
};

IndexerRequest request_for(const IndexerProblem& problem);

IndexerConfig indexer_config(const IndexerRequest& request);

// The same, with some of its tiling's fields replaced (launch/fields.h). Only for sweeps: it may not compile.
IndexerConfig indexer_config(const IndexerRequest& request, std::string_view fields);

// Every kernel that a request can get; or those for 32 and 64 heads of 128, in flat keys or pages of the usual sizes.
std::vector<IndexerConfig> indexer_catalogue(bool serving_only);

// The portable kernel serves FP8 on the portable backend, and FP4 on every one.
struct PortableIndexerPlan {
    PortableIndexerConfig config;
    PortableIndexerLayout layout;
    int max_ctas_per_sm = 1;
};

// `instructions` is the backend's, and `shared_bytes` the most that a block can have. `fields` is for sweeps, as above.
PortableIndexerPlan plan_portable_indexer(const IndexerProblem& problem, int instructions, int shared_bytes,
                                          std::string_view fields = {});

// Its kernels for E4M3 or E2M1 values. Those for serving have heads of 128.
std::vector<jit::KernelSource> portable_indexer_sources(DType values, int instructions, bool serving_only);

}  // namespace gemmsmith::plan

namespace gemmsmith {

// It shares its argument's namespace, so that engine::kernel_for finds it.
jit::KernelSource source_of(const PortableIndexerConfig& config);

}  // namespace gemmsmith
