// What the settings, the command line and the log may ask of GPUs, plans and kernels. None of it launches anything.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launch/planning.h"

namespace gemmsmith::dispatch {

struct Explanation {
    struct Part {
        double time_us;
        std::string name;

        auto operator<=>(const Part&) const = default;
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

// In several indented lines.
std::string plan_text(const launch::Plan& plan, const launch::Summary& summary);

// All the kernels for a target such as "sm_90a", or those that `warmup` compiles. Throws Error if it has none.
std::vector<jit::KernelSource> kernel_sources(std::string_view target, bool serving_only);

// The preferred backend of a GPU: "sm90", "sm100", or such as "portable-sm89".
std::string backend_name(int device);

// The SMs of the calling thread's current GPU. Empty on a machine without one.
std::optional<int> current_gpu_sms();

}  // namespace gemmsmith::dispatch
