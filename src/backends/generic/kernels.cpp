#include "backends/generic/kernels.h"

#include "backends/generic/prenorm.h"
#include "backends/generic/step_kernel.h"

namespace gemmsmith::generic {

std::vector<jit::KernelSource> kernel_sources(bool has_clusters) {
    std::vector<jit::KernelSource> sources;
    for (const auto& part : {scale_sources(), moe_sources(), quantize_sources(), prenorm_sources(has_clusters)}) {
        sources.insert(sources.end(), part.begin(), part.end());
    }
    return sources;
}

}  // namespace gemmsmith::generic
