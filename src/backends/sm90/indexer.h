// Plans and launches Hopper's FP8 indexer. Key lengths do not enter the plan, since only the device knows them.
#pragma once

#include <string_view>
#include <vector>

#include "core/problems/indexer.h"
#include "kernels/sm90/indexer/config.h"
#include "launch/launch.h"

namespace gemmsmith::sm90 {

struct IndexerRequest {
    KeySource source = KeySource::kFlat;
    DType logits = DType::kFP32;
    int heads = 1;
    int head_size = kHeadSizeStep;
    int tokens = 1;  // of a request
};

// `forced` replaces fields of the planner's tiling (launch/fields.h). It is for sweeps: that kernel may not compile.
IndexerConfig indexer_config(const IndexerRequest& request, std::string_view forced = {});

// Every kernel that a request can get; or those for 32 and 64 heads of 128, in flat keys or pages of the usual sizes.
std::vector<IndexerConfig> indexer_catalogue(bool serving_only);
std::vector<jit::KernelSource> indexer_kernels(bool serving_only);

jit::KernelSource source_of(const IndexerConfig& config);

void run_indexer(const IndexerProblem& problem, const launch::GpuCall& call);

}  // namespace gemmsmith::sm90
