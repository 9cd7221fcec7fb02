#include "plan/plan.h"

#include <algorithm>

#include "plan/buffering.h"
#include "plan/catalogue.h"
#include "plan/cost_model.h"
#include "plan/grid.h"
#include "plan/preparation.h"

namespace gemmsmith::plan {
namespace {

bool is_possible(const Choice& choice, const Request& request) {
    const Tiling& tiling = choice.tiling;
    const GemmConfig config = request.config(tiling);
    if (choice.residents > tiling.blocks_per_sm) {
        return false;
    }
    // Each main loop for FP4 rounds in its own way.
    if (config.fp4() && request.deterministic && !config.folds_in_registers()) {
        return false;
    }
    if (config.tiling.defers_store && request.k == 0) {
        return false;
    }
    if (choice.split > 1) {
        return config.can_split() && !request.deterministic && choice.sharing == Sharing::kNone &&
               choice.split <= request.k_blocks();
    }
    if (choice.sharing == Sharing::kNone) {
        return true;
    }
    if (groups_rows(request.grouping) != (choice.sharing == Sharing::kEither)) {
        return false;
    }
    if (choice.sharing == Sharing::kB) {
        return config.can_share_b() && request.n >= tiling.n() && request.m > tiling.m();
    }
    return config.can_share_a() && (choice.sharing == Sharing::kA || config.can_share_b()) && request.m >= tiling.m() &&
           request.n > tiling.n();
}

// The next kernel's blocks may crowd onto the first SMs that are free. What that costs grows with a block's work.
bool can_invite_late(const Plan& plan) {
    constexpr double kMostBlockBytes = 288 * 1024;  // from sweeps on an H200
    const ScheduleShape& shape = plan.schedule;
    const int tiles = ceil_div(shape.patches, shape.clusters);
    const double bytes = 1.0 * tiles * shape.tile_n * ceil_div(shape.k_blocks, shape.split) * plan.config.b_row_bytes();
    if (tiles > 1) {
        return bytes <= kMostBlockBytes / 2;  // blocks then also end at different times
    }
    return plan.choice.residents == plan.config.tiling.blocks_per_sm || bytes <= kMostBlockBytes;
}

// Memory idles for about a microsecond between two kernels. Prefetching more than fills that gap delays the first
// loads, and so does any prefetch where the SMs are the limit, as with many rows.
void add_early_loads(Plan& plan, const Gpu& gpu) {
    constexpr int kPrefetchedRowBytes = 512;
    constexpr double kGapUs = 1.5;
    const Request& request = plan.request;
    const int row_bytes = plan.config.b_row_bytes();
    const bool fits_gap = 1.0 * request.n * plan.schedule.k_blocks * row_bytes < kGapUs * gpu.memory_bytes_per_us;
    const bool streams = request.m <= 2 * kMmaRows && !plan.config.fp4();
    const bool late = streams && !fits_gap && can_invite_late(plan);
    plan.preload_blocks = request.constant_weights ? plan.layout.buffering.stages : 0;
    // The estimate counts on this, so it follows no setting that must leave the choice, and with it the bits, alone.
    plan.prefetch_blocks = fits_gap || late || (streams && request.m <= kFewRows) ? kPrefetchedRowBytes / row_bytes : 0;
    // FP4 is expanded more slowly than it arrives, so only its first loads gain. The counts are from an H200.
    if (plan.config.fp4() && request.m <= kFewRows && plan.config.tiling.blocks_per_sm > 1) {
        plan.prefetch_blocks = fits_gap || plan.choice.residents > 1 ? 2 : 4;
    }
    plan.invites_late = late && plan.invites_next && request.pdl && !request.constant_weights;
}

// None of these changes a result.
void add_memory_hints(Plan& plan, const Gpu& gpu) {
    const Request& request = plan.request;
    const ScheduleShape& shape = plan.schedule;
    if (!plan.repack_b && shape.grouping == Grouping::kNone && shape.sharing == Sharing::kNone) {
        add_early_loads(plan, gpu);
    }
    // With a constant layout, groups too know their first tile before the previous kernel has ended.
    if (!plan.repack_b && request.constant_layout && request.constant_weights && shape.sharing == Sharing::kNone) {
        plan.preload_blocks = plan.layout.buffering.stages;
    }
    if (plan.config.can_accumulate()) {
        // Over the later half of K, so that the rows wait in L2 for less time.
        const int blocks = std::max(1, shape.k_blocks / (groups_k(shape.grouping) ? shape.groups : 1) / shape.split);
        plan.prefetch_rows = smaller(shape.tile_m, round_up(ceil_div(2 * shape.tile_m, blocks), kWarpRows));
    }

    // With so short a K, writing d is the limit. Zeros that are written meanwhile then cost 8% more on an H100.
    plan.clears_padding_last = plan.config.has_padding() && shape.k_blocks <= 4;

    // Weights that are read once, and an output that cannot stay in L2, should not push out what is read again.
    const bool few_rows = plan.config.tiling.skinny() && request.expected_rows > 0;
    if ((few_rows ? request.expected_rows : request.m) <= shape.patch_m()) {
        plan.b_policy = CachePolicy::kEvictFirst;
    }
    const int outputs = groups_k(request.grouping) || is_batch(request.grouping) ? request.groups : 1;
    if (std::int64_t{request.m} * request.n * outputs * bytes_of(request.d) > gpu.l2_bytes) {
        plan.d_policy = CachePolicy::kEvictFirst;
    }
}

// The cost model is fitted to GEMMs that follow each other, where one CTA per SM leaves room for the next GEMM to set
// up. Inside an expert layer a small kernel comes next, and two CTAs per SM stream the weights faster. On an H200 that
// gains about 3% on layers of 16 to 512 experts, and up to 10% with skewed routing.
void favour_two_ctas_per_sm(std::vector<Plan>& plans) {
    constexpr double kTimeRatio = 0.97;
    for (Plan& plan : plans) {
        Choice single = plan.choice;
        single.residents = 1;
        const auto twin = std::ranges::find(plans, single, &Plan::choice);
        if (plan.choice.residents == 2 && plan.config.tiling.skinny() && twin != plans.end()) {
            plan.estimated_us = std::min(plan.estimated_us, kTimeRatio * twin->estimated_us);
        }
    }
}

}  // namespace

std::optional<Plan> plan_with(const Choice& choice, const Request& request, const Gpu& gpu) {
    if (!is_possible(choice, request)) {
        return std::nullopt;
    }
    const std::optional<ScheduleShape> schedule = schedule_for(choice, request, gpu);
    if (!schedule) {
        return std::nullopt;
    }
    Plan plan;
    plan.request = request;
    plan.choice = choice;
    plan.config = request.config(choice.tiling);
    plan.schedule = *schedule;
    plan.schedule.halves = plan.config.can_halve() && gains_by_halving(plan.schedule);
    const std::optional<SharedLayout> layout = layout_for(plan.config, plan.schedule, gpu);
    if (!layout) {
        return std::nullopt;
    }
    plan.layout = *layout;
    plan.invites_next = request.usable_sms(gpu.sms) == gpu.sms;
    add_preparation(plan, gpu);
    add_memory_hints(plan, gpu);
    plan.launch = {.blocks = schedule->clusters * schedule->cluster_size(),
                   .threads = choice.tiling.threads(),
                   .cluster = schedule->cluster_size(),
                   .shared_bytes = layout->bytes,
                   .dependent = request.pdl};
    plan.estimated_us = estimate(plan, gpu).total();
    return plan;
}

std::vector<Plan> ranked_plans(const Request& request, const Gpu& gpu) {
    std::vector<Plan> plans;
    const auto consider = [&](const Choice& choice) {
        if (const std::optional<Plan> plan = plan_with(choice, request, gpu)) {
            plans.push_back(*plan);
        }
    };
    for (const Tiling& tiling : tilings_for(request.config({}))) {
        for (int residents = 1; residents <= tiling.blocks_per_sm; ++residents) {
            for (int split = 1; split <= kMaxClusterSize; ++split) {
                consider({.tiling = tiling, .residents = residents, .split = split});
            }
            for (const Sharing sharing : {Sharing::kA, Sharing::kB, Sharing::kEither}) {
                consider({.tiling = tiling, .residents = residents, .sharing = sharing});
            }
        }
    }
    if (request.constant_layout && is_fp8(request.b)) {
        favour_two_ctas_per_sm(plans);
    }
    rank(plans);
    return plans;
}

}  // namespace gemmsmith::plan
