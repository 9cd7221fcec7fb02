#include "backends/sm90/packed/plan.h"

#include <algorithm>

#include "backends/sm90/packed/cost_model.h"
#include "backends/sm90/plan.h"
#include "launch/diagnostics.h"

namespace gemmsmith::sm90::packed {
namespace {

using launch::Request;

constexpr int kLeastStages = kExpandedBuffers;  // the expander watches the stage that many behind its own
constexpr int kMostStages = 32;

Config config_for(const Request& request, const Tiling& tiling) {
    Config config{.tiling = tiling,
                  .schedule = groups_rows(request.grouping) ? Schedule::kRowGroups : Schedule::kDense,
                  .a_block = request.a.has_mx_blocks() ? kMxScaleBlock : kScaleBlock,
                  .epilogue = request.epilogue,
                  .store = request.store};
    if (has_slots(request.grouping)) {
        config.schedule = request.grouping == Grouping::kSlots ? Schedule::kSlots : Schedule::kSummedSlots;
        config.store = Store::kElements;
    }
    return config;
}

// The most stages, up to `useful`, with which bytes_with(stages) is within the budget. It may be 0.
template <typename BytesWith>
int deepest(int useful, int budget, const BytesWith& bytes_with) {
    int stages = std::clamp(useful, kLeastStages, kMostStages);
    while (stages > 0 && bytes_with(stages) > budget) {
        --stages;
    }
    return stages;
}

// The hardware hands out these tiles. Under an SM limit only a persistent grid would keep off the other SMs.
bool add_slot_launch(GemmPlan& plan, const Gpu& gpu) {
    const auto& [request, choice] = std::tie(plan.request, plan.choice);
    const bool sums = request.grouping == Grouping::kSummedSlots;
    const int slots_of_row = sums ? request.top_k : 1;
    const i64 tiles = i64{request.m} * ceil_div(request.n, choice.tiling.n());
    const i64 blocks = i64{ceil_div(slots_of_row, choice.split_k)} * request.k_blocks();
    const int budget = shared_budget(choice.ctas_per_sm, gpu);
    if (choice.split_k > slots_of_row || gpu.cluster_capacity.at(choice.split_k) == 0 ||
        tiles * choice.split_k > INT32_MAX || request.usable_sms(gpu.sms) < gpu.sms || blocks * kScaleBlock > budget) {
        return false;
    }
    const auto layout_with = [&](int stages) {
        return SlotLayout(plan.config, stages, static_cast<int>(blocks), sums ? request.top_k : 0);
    };
    plan.stages = deepest(static_cast<int>(blocks), budget, [&](int stages) { return layout_with(stages).bytes; });
    plan.slot_layout = layout_with(plan.stages);
    plan.schedule = {.m = request.m,
                     .n = request.n,
                     .k_blocks = request.k_blocks(),
                     .tile_m = 1,
                     .tile_n = choice.tiling.n(),
                     .split_k = choice.split_k,
                     .cluster_tiles = static_cast<u32>(tiles),
                     .clusters = static_cast<int>(tiles),
                     .grouping = request.grouping,
                     .groups = request.groups};
    plan.launch.shared_bytes = plan.slot_layout.bytes;
    // Another token may want the same weights from L2.
    const bool one_token = request.m == (sums ? 1 : request.top_k);
    plan.b_policy = one_token ? CachePolicy::kEvictFirst : CachePolicy::kNormal;
    return true;
}

bool add_persistent_launch(GemmPlan& plan, const Gpu& gpu) {
    const auto& [request, choice] = std::tie(plan.request, plan.choice);
    const Tiling& tiling = choice.tiling;
    if (choice.split_k > 1 &&
        (!plan.config.can_split_k() || request.deterministic || choice.split_k > request.k_blocks())) {
        return false;
    }
    const std::optional<ScheduleShape> schedule =
        launch::schedule_for({.tile_m = std::clamp(choice.tile_m, 8, tiling.width),
                              .tile_n = tiling.n(),
                              .split_k = choice.split_k,
                              .split_reciprocal = ceil_div(1 << 16, choice.split_k),
                              .multicast = tiling.multicast},
                             choice.ctas_per_sm, request, gpu);
    if (!schedule) {
        return false;
    }
    plan.schedule = *schedule;
    plan.schedule.splits_tail = tiling.width >= 64 && choice.split_k == 1 && request.mean_rows() > schedule->tile_m &&
                                schedule->cluster_tiles > static_cast<u32>(schedule->clusters);
    const bool one_tile =
        request.grouping == Grouping::kNone && schedule->cluster_tiles == static_cast<u32>(schedule->clusters);
    // That gains 1 us on an H200, more than deeper stages would.
    plan.leaves_room = one_tile && 2 * choice.ctas_per_sm <= tiling.max_ctas_per_sm;
    const auto layout_with = [&](int stages) { return SharedLayout(plan.config, stages, choice.split_k); };
    plan.stages = deepest(one_tile ? ceil_div(request.k_blocks(), choice.split_k) : kMostStages,
                          shared_budget((plan.leaves_room ? 2 : 1) * choice.ctas_per_sm, gpu),
                          [&](int stages) { return layout_with(stages).bytes; });
    plan.layout = layout_with(plan.stages);
    plan.launch.shared_bytes = plan.layout.bytes;
    // Prefetching more than fills the gap between two kernels delays the first loads: 8 blocks cost an H200 up to 1.5
    // us.
    plan.prefetch_blocks = choice.ctas_per_sm > 2 ? 0 : 2;
    // Weights that are read once should not push out what is read again.
    const bool read_once = request.mean_rows() <= schedule->tile_m;
    plan.b_policy = read_once ? CachePolicy::kEvictFirst : CachePolicy::kNormal;
    return true;
}

}  // namespace

bool has_tiling(const Tiling& tiling, const Request& request) {
    return std::ranges::count(tilings_for(config_for(request, {})), tiling) > 0;
}

std::optional<GemmPlan> plan_with(const Choice& choice, const Request& request, const Gpu& gpu) {
    GemmPlan plan{.request = request,
                  .choice = choice,
                  .config = config_for(request, choice.tiling),
                  .pdl_trigger = request.pdl_trigger(gpu.sms),
                  .watchdog_ms = launch::watchdog_ms()};
    if (choice.split_k < 1 || choice.split_k > kMaxClusterSize || choice.ctas_per_sm < 1 ||
        choice.ctas_per_sm > choice.tiling.max_ctas_per_sm ||
        !(plan.config.has_slots() ? add_slot_launch : add_persistent_launch)(plan, gpu) || plan.stages < kLeastStages) {
        return std::nullopt;
    }
    plan.preparation = generic::preparation_for(request, gpu);
    plan.launch.ctas = plan.schedule.clusters * plan.schedule.cluster_size();
    plan.launch.threads = plan.config.threads();
    plan.launch.cluster = plan.schedule.cluster_size();
    plan.launch.dependent = request.pdl;
    plan.estimated_us = estimate(plan, gpu).total();
    return plan;
}

std::vector<GemmPlan> ranked_plans(const Request& request, const Gpu& gpu) {
    std::vector<GemmPlan> plans;
    const auto add = [&](const Choice& choice) {
        if (const std::optional<GemmPlan> plan = plan_with(choice, request, gpu)) {
            plans.push_back(*plan);
        }
    };
    for (const Tiling& tiling : tilings_for(config_for(request, {}))) {
        for (int ctas_per_sm = 1; ctas_per_sm <= tiling.max_ctas_per_sm; ++ctas_per_sm) {
            for (int split_k = 1; split_k <= kMaxClusterSize; ++split_k) {
                add({tiling, split_k, ctas_per_sm});
            }
        }
        if (tiling.is_wide()) {
            add({.tiling = tiling, .tile_m = 128});
        }
    }
    launch::rank(plans);
    return plans;
}

}  // namespace gemmsmith::sm90::packed
