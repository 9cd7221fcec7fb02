#pragma once

#include <variant>

#include "jit/jit.h"
#include "kernels/generic/repack/params.h"
#include "kernels/portable/gemm/config.h"
#include "kernels/sm90/gemm/config.h"
#include "kernels/sm90/indexer/config.h"

namespace gemmsmith::plan {

// An empty kernel, with which the driver is asked how many clusters fit on a GPU.
struct ProbeConfig {
    bool operator==(const ProbeConfig&) const = default;
};

struct KTableConfig {
    bool has_maps = true;  // for Hopper's own kernels

    bool operator==(const KTableConfig&) const = default;
};

// One entry of the catalogue.
using Kernel = std::variant<GemmConfig, PortableConfig, IndexerConfig, RepackConfig, KTableConfig, ProbeConfig>;

// Only a product's own kernel has "gemm" in its name, so that a profile can be searched for it.
std::string name_of(const Kernel& kernel);

jit::KernelSource source_of(const Kernel& kernel);

}  // namespace gemmsmith::plan
