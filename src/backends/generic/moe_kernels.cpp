#include "backends/generic/moe_kernels.h"

#include <algorithm>
#include <array>

#include "backends/sm90/catalogue.h"
#include "core/error.h"
#include "kernels/sm90/gemm/swiglu_params.h"

namespace gemmsmith::plan {
namespace {

struct Entry {
    const char* name;
    const char* header;
    const char* function;
    const char* step;
    MoeCtas blocks = {kMoeThreads, 4};
};

// In the order of MoeConfig::Job.
constexpr std::array<Entry, 6> kEntries = {{
    {"moe_route", "gather", "route", "Routing", {kRouteThreads, 1}},
    {"moe_gather", "gather", "gather", "Gather"},
    {"moe_spread_scales", "activate", "spread_scales", "ScaleSpreading"},
    {"moe_swiglu", "activate", "activate", "Activation"},
    {"moe_combine", "combine", "combine<DType::kBF16>", "Combination", {kMoeThreads, 3}},
    {"moe_combine_f32", "combine", "combine<DType::kFP32>", "Combination", {kMoeThreads, 3}},
}};

bool holds_gate_and_up(const Tiling& tiling) {
    return tiling.left_parts == 1 && tiling.right_parts == 2 && tiling.n() == kSwigluTileColumns;
}

// What moe_swiglu adds to a plain product: a launch, and a pass over gate, up and h.
double separate_swiglu_us(const Request& request, const Gpu& gpu) {
    constexpr double kLaunchUs = 2;
    const double rows = std::min<double>(request.m, static_cast<double>(request.groups) * request.expected_rows);
    return kLaunchUs + rows * request.n * (bytes_of(DType::kBF16) + 0.5) / gpu.memory_bytes_per_us;
}

}  // namespace

jit::KernelSource source_of(const MoeConfig& config) {
    const Entry& entry = kEntries.at(static_cast<std::size_t>(config.job));
    return {.name = entry.name,
            .text = concat("#include \"kernels/generic/moe/", entry.header, ".cuh\"\n",
                           "using namespace gemmsmith;\nusing namespace generic::moe;\n\n",
                           "extern \"C\" __global__ __launch_bounds__(", entry.blocks.threads, ", ",
                           entry.blocks.per_sm, ")\n",  //
                           "void ", entry.name, "(const __grid_constant__ MoeParams<", entry.step, "> params) {\n",
                           "    ", entry.function, "(params);\n}\n")};
}

MoeCtas blocks_of(const MoeConfig& config) {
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

bool can_end_in_swiglu(const Request& request) {
    return request.a == DType::kE4M3 && request.b == DType::kE4M3 && request.b_access == Access::kDirect &&
           !request.b_row_scales && !request.b_packed_scales && request.a_scale_k == kScaleBlock &&
           request.b_scale_k == kScaleBlock && request.n % kSwigluTileColumns == 0;
}

std::optional<Plan> plan_swiglu(const Request& request, const Gpu& gpu, bool interleaved) {
    Request fused_request = request;
    fused_request.swiglu = true;
    std::vector<Plan> fused;
    for (const GemmConfig& config : swiglu_catalogue()) {
        for (const Multicast multicast : {Multicast::kNone, Multicast::kEither}) {
            if (const auto plan = plan_with({.tiling = config.tiling, .multicast = multicast}, fused_request, gpu)) {
                fused.push_back(*plan);
            }
        }
    }
    rank(fused);
    // A plain product of interleaved weights needs a scale for each row, which is slower with any number of rows.
    const double apart_us = ranked_plans(request, gpu).front().estimated_us + separate_swiglu_us(request, gpu);
    if (fused.empty() || (!interleaved && fused.front().estimated_us > apart_us)) {
        return std::nullopt;
    }
    return fused.front();
}

std::vector<GemmConfig> swiglu_catalogue() {
    std::vector<GemmConfig> configs;
    for (const Tiling& tiling : tilings_for({.schedule = Schedule::kRowGroups})) {
        if (holds_gate_and_up(tiling)) {
            configs.push_back({.tiling = tiling, .schedule = Schedule::kRowGroups, .swiglu = true});
        }
    }
    return configs;
}

}  // namespace gemmsmith::plan
