// The small kernels of an expert layer.
#pragma once

#include <cstdint>
#include <vector>

#include "jit/jit.h"

namespace gemmsmith::plan {

struct MoeConfig {
    enum class Job : std::uint8_t { kRoute, kGather, kGatherFew, kSpreadScales, kActivate, kCombine, kCombineFloats };
    Job job;

    bool operator==(const MoeConfig&) const = default;
};

struct MoeBlocks {
    int threads;
    int per_sm;  // that its registers leave room for
};

jit::KernelSource source_of(const MoeConfig& config);
MoeBlocks blocks_of(const MoeConfig& config);

// All of them, for the warm-up.
std::vector<jit::KernelSource> moe_kernel_sources();

}  // namespace gemmsmith::plan
