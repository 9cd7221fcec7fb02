// The quantisers' kernels.
#pragma once

#include <vector>

#include "jit/jit.h"
#include "kernels/generic/quantize/params.h"

namespace gemmsmith::plan {

struct QuantizeKernel {
    QuantizeConfig config;

    bool operator==(const QuantizeKernel&) const = default;
};

struct TailKernel {
    bool operator==(const TailKernel&) const = default;
};

jit::KernelSource source_of(const QuantizeKernel& kernel);
jit::KernelSource source_of(const TailKernel& kernel);

// The usual forms, for the warm-up.
std::vector<jit::KernelSource> quantize_sources();

}  // namespace gemmsmith::plan
