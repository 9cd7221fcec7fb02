// What the command line asks of the planner. None of it needs a GPU.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/problems/gemm.h"
#include "jit/jit.h"

namespace gemmsmith::engine {

struct Explanation {
    struct Part {
        std::string name;
        double time_us;
    };
    struct Contender {
        std::string headline;
        double time_us;
        std::string limit;  // the name of its longest part
    };

    std::string request;
    std::string gpu;
    std::string plan;                // the winner, in several lines
    std::int64_t plans = 0;          // that were compared
    std::vector<Part> parts;         // of the winner's estimate. The first is added to the rest, which overlap
    std::vector<Contender> ranking;  // the best plan of each headline, the winner first
};

// The plan for a problem, and why it won. `gpu` is such as "h100"; "" means the current GPU, or an H100 on a machine
// with none. The problem's data is not read.
Explanation explain(const GemmProblem& problem, std::string_view gpu);

enum class Catalogue {
    kServing,  // what `warmup` compiles
    kAll,
};

// The kernels for a target such as "sm_90a". Throws Error for a target that has none.
std::vector<jit::KernelSource> kernel_sources(Catalogue catalogue, std::string_view target);

}  // namespace gemmsmith::engine
