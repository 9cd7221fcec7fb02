#include "backends/generic/prenorm.h"

#include <algorithm>
#include <array>
#include <limits>

#include "backends/generic/kernels.h"
#include "core/view_of.h"
#include "cuda/instruction_set.h"
#include "launch/entry_point.h"

namespace gemmsmith {

// In the config's namespace, where launch::kernel_for looks for it.
static jit::KernelSource source_of(const PrenormConfig& config) {
    return launch::write_source({.name = concat("tf32_hc_prenorm_gemm_", config.rows, "x", config.columns),
                                 .header = "kernels/generic/prenorm/prenorm.cuh",
                                 .definitions = launch::define_config(config),
                                 .function = "generic::prenorm<kConfig>",
                                 .params = "PrenormParams",
                                 .threads = PrenormConfig::kThreads,
                                 .ctas_per_sm = config.max_ctas_per_sm(),
                                 .has_dynamic_shared_memory = true});
}

}  // namespace gemmsmith

namespace gemmsmith::generic {
namespace {

// Tall tiles read b least often. The narrow one spreads b over many SMs when a has few rows.
constexpr std::array<PrenormConfig, 5> kConfigs = {{{128, 24}, {128, 32}, {64, 24}, {64, 32}, {16, 8}}};
// A row's bits depend on the warps and CTAs that share its K, so deterministic mode fixes both.
constexpr int kDeterministicRows = 64;
// More clusters gain nothing, so beyond this each takes several tiles.
constexpr int kMaxClusters = 1 << 20;

// The kernel is bound by memory, so costs are counted in the bytes that one CTA reads. These are estimates.
constexpr double kTileCost = 64 * 1024;     // filling the ring, and storing
constexpr double kClusterCost = 32 * 1024;  // two cluster barriers
constexpr double kSharedSmSlowdown = 1.5;   // of a CTA that shares its SM

PrenormPlan plan_with(const PrenormConfig& config, int cluster, int most_clusters, const PrenormProblem& problem) {
    const int across = std::max(1, ceil_div(problem.n, config.columns));  // the squares are summed even if N is 0
    const int tiles = ceil_div(problem.m, config.rows) * across * problem.splits;
    const int longest_split = SplitRuns(problem.k, problem.splits).of(0).length;
    return {config,
            {.tiles_across = across,
             .tiles = tiles,
             .clusters = std::min(tiles, most_clusters),
             .cluster = cluster,
             .k_per_cta = ceil_div(longest_split, config.depth() * cluster) * config.depth()}};
}

double cost_of(const PrenormPlan& plan, const Gpu& gpu) {
    const auto& [config, grid] = plan;
    const int stages = grid.k_per_cta / config.depth();
    const double tile = 1.0 * stages * config.stage_bytes() + kTileCost + (grid.cluster > 1 ? kClusterCost : 0);
    const int capacity = gpu.cluster_capacity.at(grid.cluster);
    const int at_once = std::min(grid.clusters, config.max_ctas_per_sm() * capacity);
    const double longest_cta = ceil_div(grid.tiles, at_once) * tile * (at_once > capacity ? kSharedSmSlowdown : 1);
    const double share_of_l2 = tile * grid.tiles * grid.cluster / gpu.sms;
    return std::max(longest_cta, share_of_l2);
}

// A single row's stride means nothing, and must not cost it the vector loads.
TypedView input_of(Matrix matrix, int rows) {
    matrix.row_stride = rows > 1 ? matrix.row_stride : 0;
    return view_of(matrix);
}

}  // namespace

PrenormPlan plan_prenorm(const PrenormProblem& problem, const Gpu& gpu, bool has_clusters, int sm_limit,
                         bool deterministic) {
    const bool limited = sm_limit > 0 && sm_limit < gpu.sms;
    const int largest_cluster = has_clusters && !deterministic ? kMaxClusterSize : 1;
    PrenormPlan best;
    double least = std::numeric_limits<double>::infinity();
    for (PrenormConfig config : kConfigs) {
        config.has_clusters = has_clusters;
        if (deterministic && config.rows != kDeterministicRows) {
            continue;
        }
        for (int cluster = 1; cluster <= largest_cluster; ++cluster) {
            const int most_clusters = limited ? sm_limit / cluster : kMaxClusters;
            if (most_clusters == 0 || gpu.cluster_capacity.at(cluster) == 0) {
                continue;
            }
            const PrenormPlan plan = plan_with(config, cluster, most_clusters, problem);
            if (const double cost = cost_of(plan, gpu); cost < least) {
                least = cost;
                best = plan;
            }
        }
    }
    best.grid.pdl_trigger = !limited;
    return best;
}

void run(const PrenormProblem& problem, const launch::GpuCall& call) {
    const bool has_clusters = cuda::instruction_set_of(call.device()).has_wgmma;
    const auto [config, grid] =
        plan_prenorm(problem, launch::measured_gpu(call), has_clusters, settings.sm_limit, settings.deterministic);
    const PrenormParams params{.a = input_of(problem.a, problem.m),
                               .b = input_of(problem.b, problem.n),
                               .d = view_of(problem.d),
                               .squares = view_of(problem.squares),
                               .m = problem.m,
                               .n = problem.n,
                               .splits = problem.splits,
                               .split_runs = {problem.k, problem.splits},
                               .grid = grid};
    const cuda::LaunchShape shape{.ctas = grid.clusters * grid.cluster,
                                  .threads = PrenormConfig::kThreads,
                                  .cluster = grid.cluster,
                                  .shared_bytes = config.shared_bytes(),
                                  .dependent = settings.pdl};
    call.launch(config, shape, params);
}

std::vector<jit::KernelSource> prenorm_sources(bool has_clusters) {
    std::vector<jit::KernelSource> sources;
    sources.reserve(kConfigs.size());
    for (PrenormConfig config : kConfigs) {
        config.has_clusters = has_clusters;
        sources.push_back(source_of(config));
    }
    return sources;
}

}  // namespace gemmsmith::generic
