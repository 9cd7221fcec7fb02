#include "backends/sm100/plan.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "launch/diagnostics.h"

namespace gemmsmith::sm100 {
namespace {

using launch::Access;
using launch::Request;

constexpr std::array<Tiling, 6> kTilings = {{{16}, {32}, {64}, {128}, {128, 2}, {256, 2}}};

// A promotion overlaps the MMAs only if it has a second accumulator.
bool is_in_catalogue(const GemmConfig& config) {
    return std::ranges::find(kTilings, config.tiling) != kTilings.end() &&
           (!config.promotes() || config.accumulators() > 1);
}

// The tiles that hold results, counting a pair's as one. For groups of rows only the GPU knows them.
double expected_cluster_tiles(const GemmPlan& plan) {
    const Request& request = plan.request;
    const ScheduleShape& shape = plan.schedule;
    if (!groups_rows(request.grouping)) {
        return 1.0 * shape.cluster_tiles * launch::d_matrices(request.grouping, request.groups);
    }
    // A group ends in a partial tile, unless its alignment fills that up. A row index also cuts each dense tile.
    const bool is_masked = request.grouping == Grouping::kMasked;
    const int rows = std::max(request.mean_rows(), 1);
    const double groups = is_masked ? request.groups : std::min(request.groups, ceil_div(request.m, request.alignment));
    const bool straddles = !is_masked && request.alignment % shape.tile_m != 0 && rows > request.alignment;
    return groups * (ceil_div(rows, shape.tile_m) + (straddles ? 0.5 : 0)) * shape.cluster_tile_columns;
}

// What one block of K asks of an SM's busiest unit. docs/internals/blackwell.md derives these counts.
double block_cycles(const GemmPlan& plan) {
    const Tiling& tiling = plan.config.tiling;
    const double tensor_cores = 2.0 * tiling.m;
    const double operand_reads = kTileColumns + tiling.loaded_rows();
    if (!plan.config.promotes()) {
        return std::max(tensor_cores, operand_reads);
    }
    const bool multiplies_scales = plan.config.loop == MainLoop::kPromoted && !has_one_scale(plan.request.b);
    const double issue_slots = tiling.m * ((multiplies_scales ? 2 : 1) + 1.0 / 4 + 1.0 / 16);
    return std::max({tensor_cores, operand_reads + tiling.m, issue_slots});
}

}  // namespace

std::optional<MainLoop> main_loop_for(const OperandFormat& a, const OperandFormat& b) {
    if (!a.has_scales()) {
        return a.element == DType::kFP32 ? std::nullopt : std::optional(MainLoop::kPlain);
    }
    if (a.has_packed_scales()) {
        return b.has_packed_scales() ? std::optional(MainLoop::kBlockScaled) : std::nullopt;
    }
    // FP32 scales are applied once for a whole stage.
    if (a.has_mx_blocks() || (!b.has_packed_scales() && (b.has_mx_blocks() || b.is_fp4()))) {
        return std::nullopt;
    }
    return b.has_packed_scales() ? MainLoop::kMixed : MainLoop::kPromoted;
}

// No constant here is measured on Blackwell. The clock follows from the data sheet's peak, the rate of L2 is the least
// that explains cuBLAS's published speed, and the latencies are Hopper's.
launch::Estimate estimate(const GemmPlan& plan, const Gpu& gpu) {
    constexpr double kCyclesPerUs = 1855;
    constexpr double kL2BytesPerUs = 8e4;  // to one SM
    constexpr double kLaunchUs = 2.5;
    constexpr double kLoadUs = 0.8;
    constexpr double kReductionUs = 1;
    constexpr double kStoreCyclesPerRow = 8;

    const Request& request = plan.request;
    const GemmConfig& config = plan.config;
    const int split_k = plan.choice.split_k;
    const double tiles = expected_cluster_tiles(plan);
    const double waves = std::ceil(tiles / plan.schedule.clusters);
    const double blocks = std::ceil(1.0 * request.k_blocks() / (groups_k(request.grouping) ? request.groups : split_k));
    const double rows = std::min(config.tiling.m, request.mean_rows());
    const double main_loop_us = blocks * block_cycles(plan) / kCyclesPerUs;
    const double store_us = rows / split_k * kStoreCyclesPerRow / kCyclesPerUs;
    // Consumers that promote cannot store meanwhile.
    const double tile_us = config.promotes() ? main_loop_us + store_us : std::max(main_loop_us, store_us);
    const double b_row_bytes = request.b.is_fp4() ? kBlockBytes / 2 : kBlockBytes;
    const double block_bytes = kTileColumns * b_row_bytes + config.tiling.loaded_rows() * kBlockBytes;
    const double b_rows = 1.0 * launch::b_matrices(request.grouping, request.groups) * request.n;
    return {.fixed = kLaunchUs + kLoadUs + store_us + (split_k > 1 ? kReductionUs : 0),
            .sm = waves * tile_us,
            .latency = waves * blocks * kLoadUs / config.stages(),
            .memory = b_rows * request.k_blocks() * b_row_bytes / gpu.memory_bytes_per_us,
            .l2 = waves * blocks * block_bytes / kL2BytesPerUs};
}

std::optional<GemmPlan> plan_with(const Choice& choice, const Request& request, const Gpu& gpu) {
    const auto [tiling, split_k] = choice;
    GemmPlan plan{
        .request = request, .choice = choice, .config = {main_loop_for(request.a, request.b).value(), tiling}};
    const bool may_split = tiling.can_split_k() && request.grouping == Grouping::kNone && !request.deterministic;
    if (!is_in_catalogue(plan.config) || split_k < 1 ||
        split_k > (may_split ? std::min(kMaxClusterSize, request.k_blocks()) : 1)) {
        return std::nullopt;
    }
    if (request.a_access == Access::kTransposed && tiling.loaded_rows() < kBoxRows) {
        plan.request.a_access = Access::kRepackTransposed;
    }
    // To the schedule, a pair is a cluster that shares its rows of a.
    const ScheduleShape tile{.tile_m = tiling.m,
                             .tile_n = kTileColumns,
                             .split_k = split_k,
                             .multicast = tiling.ctas == 2 ? Multicast::kA : Multicast::kNone};
    const std::optional<ScheduleShape> schedule = launch::schedule_for(tile, 1, request, gpu);
    if (!schedule) {
        return std::nullopt;
    }
    plan.schedule = *schedule;
    plan.launch = {.ctas = schedule->clusters * schedule->cluster_size(),
                   .threads = plan.config.threads(),
                   .cluster = schedule->cluster_size(),
                   .shared_bytes = kSharedBytes,
                   .dependent = request.pdl};
    plan.pdl_trigger = request.pdl_trigger(gpu.sms);
    plan.watchdog_ms = launch::watchdog_ms();
    plan.preparation = generic::preparation_for(plan.request, gpu);
    plan.estimated_us = estimate(plan, gpu).total();
    return plan;
}

std::vector<GemmPlan> ranked_plans(const Request& request, const Gpu& gpu) {
    std::vector<GemmPlan> plans;
    for (const Tiling& tiling : kTilings) {
        for (int split_k = 1; split_k <= kMaxClusterSize; ++split_k) {
            if (const auto plan = plan_with({tiling, split_k}, request, gpu)) {
                plans.push_back(*plan);
            }
        }
    }
    launch::rank(plans);
    return plans;
}

std::vector<GemmConfig> gemm_kernels() {
    std::vector<GemmConfig> configs;
    for (const MainLoop loop : {MainLoop::kPlain, MainLoop::kPromoted, MainLoop::kBlockScaled, MainLoop::kMixed}) {
        for (const Tiling& tiling : kTilings) {
            if (is_in_catalogue({loop, tiling})) {
                configs.push_back({loop, tiling});
            }
        }
    }
    return configs;
}

}  // namespace gemmsmith::sm100
