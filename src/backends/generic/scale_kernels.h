// The kernels that move scales between layouts, and the one that expands FP4.
#pragma once

#include <cstdint>
#include <vector>

#include "jit/jit.h"
#include "kernels/generic/scales/params.h"

namespace gemmsmith::plan {

struct ScaleConfig {
    enum class Job : std::uint8_t { kTranspose, kPack, kPackGroups, kUnpack, kBytes, kExpandFp4 };
    Job job;

    bool operator==(const ScaleConfig&) const = default;
};

jit::KernelSource source_of(const ScaleConfig& config);

// All of them, for the warm-up.
std::vector<jit::KernelSource> scale_kernel_sources();

// A tile that is long in the source's contiguous dimension, but little longer than the source.
ScaleTile tile_for(const ScaleCopy& copy);

}  // namespace gemmsmith::plan
