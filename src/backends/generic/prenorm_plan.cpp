#include "backends/generic/prenorm_plan.h"

#include <algorithm>
#include <array>
#include <limits>

#include "core/error.h"

namespace gemmsmith {

jit::KernelSource source_of(const PrenormConfig& config) {
    const std::string name = concat("tf32_hc_prenorm_gemm_", config.rows, "x", config.columns);
    return {.name = name,
            .text = concat("#include \"kernels/generic/prenorm/prenorm.cuh\"\nusing namespace gemmsmith;\n\n",
                           "constexpr PrenormConfig kConfig{.rows = ", config.rows, ", .columns = ", config.columns,
                           config.portable ? ", .portable = true" : "", "};\n\n",  //
                           "extern \"C\" __global__ ", "__launch_bounds__(PrenormConfig::kThreads, ",
                           config.max_ctas_per_sm(), ")\n",  //
                           "void ", name, "(const __grid_constant__ PrenormParams params) {\n",
                           "    generic::prenorm<kConfig>(params);\n}\n"),
            .has_dynamic_shared_memory = true};
}

}  // namespace gemmsmith

namespace gemmsmith::plan {
namespace {

// Tall tiles read b least often. The narrow one spreads b over many SMs when a has few rows.
constexpr std::array<PrenormConfig, 5> kConfigs = {{{128, 24}, {128, 32}, {64, 24}, {64, 32}, {16, 8}}};
// A row's bits depend on the warps and blocks that share its K, so deterministic mode fixes both.
constexpr int kDeterministicRows = 64;
// Blocks beyond these gain nothing, and each block then takes several tiles.
constexpr int kMaxClusters = 1 << 20;

// The kernel is bound by memory, so costs are counted in the bytes that one block reads. These are estimates.
constexpr double kTileCost = 64 * 1024;     // filling the ring, and storing
constexpr double kClusterCost = 32 * 1024;  // two cluster barriers
constexpr double kSharedSmSlowdown = 1.5;   // of a block that has a neighbour on its SM

PrenormPlan plan_with(const PrenormConfig& config, int cluster, int most_clusters, const PrenormRequest& request) {
    const int across = std::max(1, ceil_div(request.n, config.columns));  // the squares are summed even if N is 0
    const int tiles = ceil_div(request.m, config.rows) * across * request.splits;
    const int longest_split = SplitRuns(request.k, request.splits).of(0).length;
    return {.config = config,
            .tiles_across = across,
            .tiles = tiles,
            .clusters = std::min(tiles, most_clusters),
            .cluster = cluster,
            .steps = ceil_div(longest_split, config.depth() * cluster)};
}

double cost_of(const PrenormPlan& plan, const Gpu& gpu) {
    const double tile =
        1.0 * plan.steps * plan.config.stage_bytes() + kTileCost + (plan.cluster > 1 ? kClusterCost : 0);
    const int capacity = gpu.cluster_capacity.at(plan.cluster);
    const int at_once = std::min(plan.clusters, plan.config.max_ctas_per_sm() * capacity);
    const double longest_block = ceil_div(plan.tiles, at_once) * tile * (at_once > capacity ? kSharedSmSlowdown : 1);
    const double share_of_l2 = tile * plan.tiles * plan.cluster / gpu.sms;
    return std::max(longest_block, share_of_l2);
}

}  // namespace

PrenormPlan plan_prenorm(const PrenormRequest& request, const Gpu& gpu) {
    const bool limited = request.sm_limit > 0 && request.sm_limit < gpu.sms;
    const int largest_cluster = request.deterministic || request.portable ? 1 : kMaxClusterSize;
    PrenormPlan best;
    double least = std::numeric_limits<double>::infinity();
    for (PrenormConfig config : kConfigs) {
        config.portable = request.portable;
        if (request.deterministic && config.rows != kDeterministicRows) {
            continue;
        }
        for (int cluster = 1; cluster <= largest_cluster; ++cluster) {
            const int most_clusters = limited ? request.sm_limit / cluster : kMaxClusters;
            if (most_clusters == 0 || gpu.cluster_capacity.at(cluster) == 0) {
                continue;
            }
            const PrenormPlan plan = plan_with(config, cluster, most_clusters, request);
            if (const double cost = cost_of(plan, gpu); cost < least) {
                least = cost;
                best = plan;
            }
        }
    }
    best.pdl_trigger = !limited;
    return best;
}

std::vector<jit::KernelSource> prenorm_sources(bool portable) {
    std::vector<jit::KernelSource> sources;
    sources.reserve(kConfigs.size());
    for (PrenormConfig config : kConfigs) {
        config.portable = portable;
        sources.push_back(gemmsmith::source_of(config));
    }
    return sources;
}

}  // namespace gemmsmith::plan
