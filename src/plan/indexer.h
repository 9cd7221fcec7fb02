// The indexer's planner. Sizes other than a request's tokens do not enter, since only the device knows the lengths.
#pragma once

#include <string_view>
#include <vector>

#include "core/indexer_problem.h"
#include "kernels/common/indexer_config.h"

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

// The same, with some of its tiling's fields replaced (plan/fields.h). Only for sweeps: it may not compile.
IndexerConfig indexer_config(const IndexerRequest& request, std::string_view fields);

// Every kernel that a request can get; or those for 32 and 64 heads of 128, in flat keys or pages of the usual sizes.
std::vector<IndexerConfig> indexer_catalogue(bool serving_only);

}  // namespace gemmsmith::plan
