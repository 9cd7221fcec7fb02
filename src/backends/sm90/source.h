// The names and sources of Hopper's GEMM kernels.
#pragma once

#include "jit/jit.h"
#include "kernels/sm90/gemm/config.h"

namespace gemmsmith::sm90 {

// The kernel that writes the table of groups along K, with two tensor maps for each group.
struct KTableConfig {
    bool operator==(const KTableConfig&) const = default;
};

std::string name_of(const GemmConfig& config);

jit::KernelSource source_of(const GemmConfig& config);
jit::KernelSource source_of(const KTableConfig& config);

}  // namespace gemmsmith::sm90
