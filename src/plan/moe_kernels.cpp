#include "plan/moe_kernels.h"

#include <array>

#include "core/error.h"
#include "kernels/common/moe_params.h"

namespace gemmsmith::plan {
namespace {

struct Entry {
    const char* name;
    const char* header;
    const char* function;
    const char* step;
    MoeBlocks blocks = {kMoeThreads, 4};
};

// In the order of MoeConfig::Job.
constexpr std::array<Entry, 7> kEntries = {{
    {"moe_route", "gather", "route", "Routing", {kRouteThreads, 1}},
    {"moe_gather", "gather", "gather<CountedSlots>", "Gather"},
    {"moe_route_and_gather", "gather", "gather<FewSlots>", "Gather"},
    {"moe_spread_scales", "activate", "spread_scales", "ScaleSpreading"},
    {"moe_swiglu", "activate", "activate", "Activation"},
    {"moe_combine", "combine", "combine<DType::kBF16>", "Combination", {kMoeThreads, 3}},
    {"moe_combine_f32", "combine", "combine<DType::kFP32>", "Combination", {kMoeThreads, 3}},
}};

}  // namespace

jit::KernelSource source_of(const MoeConfig& config) {
    const Entry& entry = kEntries.at(static_cast<std::size_t>(config.job));
    return {.name = entry.name,
            .text = concat("#include \"kernels/portable/moe/", entry.header, ".cuh\"\n",
                           "using namespace gemmsmith;\nusing namespace portable::moe;\n\n",
                           "extern \"C\" __global__ __launch_bounds__(", entry.blocks.threads, ", ",
                           entry.blocks.per_sm, ")\n",  //
                           "void ", entry.name, "(const __grid_constant__ MoeParams<", entry.step, "> params) {\n",
                           "    ", entry.function, "(params);\n}\n")};
}

MoeBlocks blocks_of(const MoeConfig& config) {
    return kEntries.at(static_cast<std::size_t>(config.job)).blocks;
}

std::vector<jit::KernelSource> moe_kernel_sources() {
    std::vector<jit::KernelSource> sources;
    sources.reserve(kEntries.size());
    for (std::size_t job = 0; job < kEntries.size(); ++job) {
        sources.push_back(source_of({static_cast<MoeConfig::Job>(job)}));
    }
    return sources;
}

}  // namespace gemmsmith::plan
