// What the command line asks of the planner. None of it needs a GPU.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "jit/jit.h"

namespace gemmsmith::engine {

// The plan for an FP8 product with BF16 output, why it won and the runners-up, as plain text. `gpu` is "h100" or
// "h200"; "" means the current GPU, or an H100 on a machine with none.
std::string explain(std::int64_t m, std::int64_t n, std::int64_t k, std::string_view gpu);

enum class Catalogue {
    kServing,  // what `warmup` compiles
    kAll,
};

// The kernels for a target such as "sm_90a". Throws Error for a target that has none.
std::vector<jit::KernelSource> kernel_sources(Catalogue catalogue, std::string_view target);

}  // namespace gemmsmith::engine
