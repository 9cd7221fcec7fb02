#include "plan/plan.h"

#include <algorithm>
#include <functional>

#include "plan/catalogue.h"
#include "plan/cost_model.h"

namespace gemmsmith::plan {
namespace {

constexpr int kMaxStages = 24;
constexpr int kReservedSharedBytes = 1024;  // that the driver keeps for each resident block

int usable_sms(const Request& request, const Gpu& gpu) {
    return request.sm_limit > 0 ? std::min(request.sm_limit, gpu.sms) : gpu.sms;
}

// Under an SM limit there are no more blocks than SMs, because the hardware spreads blocks over all that it has.
int resident_clusters(int size, int blocks_per_sm, const Request& request, const Gpu& gpu) {
    const int sms = usable_sms(request, gpu);
    const int capacity = gpu.cluster_capacity.at(size);
    return sms < gpu.sms ? std::min(capacity, sms / size) : capacity * blocks_per_sm;
}

bool is_possible(const Choice& choice, const Request& request) {
    const Tiling& tiling = choice.tiling;
    const GemmConfig config = request.config(tiling);
    if (choice.residents > tiling.blocks_per_sm) {
        return false;
    }
    if (config.tiling.defers_store && request.k == 0) {
        return false;
    }
    if (choice.split > 1) {
        return config.can_split() && !request.deterministic && choice.sharing == Sharing::kNone &&
               choice.split <= request.k_blocks();
    }
    if (choice.sharing == Sharing::kA) {
        return config.can_share_a() && request.m >= tiling.m() && request.n > tiling.n();
    }
    if (choice.sharing == Sharing::kB) {
        return config.can_share_b() && request.n >= tiling.n() && request.m > tiling.m() &&
               request.grouping != Grouping::kRowIndices;
    }
    return true;
}

// An upper bound, where the device decides.
std::int64_t most_patches(const ScheduleShape& shape) {
    const std::int64_t columns = shape.patch_columns;
    const std::int64_t partial_rows = shape.grouping == Grouping::kRowEnds ? shape.groups : 0;
    return (ceil_div(shape.m, shape.patch_m()) + partial_rows) * columns * d_matrices(shape.grouping, shape.groups);
}

// Bands of about 2048 rows make the running tiles a near square. Rows of different groups share no weights, and
// small groups stream theirs best one row of tiles at a time: 10% on an H100 for 32 groups of 256 rows.
int band_for(const ScheduleShape& shape, int patch_rows) {
    int most = std::max(1, 2048 / shape.patch_m());
    if (shape.grouping == Grouping::kRowIndices) {
        const int in_group = patch_rows / shape.groups;
        most = in_group < 4 ? 1 : std::min(most, in_group);
    }
    return ceil_div(patch_rows, ceil_div(patch_rows, most));
}

std::optional<ScheduleShape> schedule_for(const Choice& choice, const Request& request, const Gpu& gpu) {
    const Tiling& tiling = choice.tiling;
    ScheduleShape shape{.m = request.m,
                        .n = request.n,
                        .k_blocks = request.k_blocks(),
                        .tile_m = tiling.m(),
                        .tile_n = tiling.n(),
                        .split = choice.split,
                        .split_reciprocal = ceil_div(1 << 16, choice.split),
                        .sharing = choice.sharing,
                        .grouping = request.grouping,
                        .groups = request.groups,
                        .alignment = request.alignment};
    shape.patch_columns = ceil_div(shape.n, shape.patch_n());
    const int patch_rows = ceil_div(shape.m, shape.patch_m());
    const std::int64_t patches = std::int64_t{patch_rows} * shape.patch_columns;
    const int resident = resident_clusters(shape.cluster_size(), choice.residents, request, gpu);
    if (resident == 0 || patches > INT32_MAX || (choice.split > 1 && patches > resident)) {
        return std::nullopt;
    }
    // More residents must mean more blocks, or it is the same plan again.
    if (choice.residents > 1 && resident_clusters(shape.cluster_size(), choice.residents - 1, request, gpu) >=
                                    std::min<std::int64_t>(most_patches(shape), resident)) {
        return std::nullopt;
    }
    shape.patches = static_cast<u32>(patches);
    shape.clusters = static_cast<int>(std::min<std::int64_t>(most_patches(shape), resident));
    shape.band = band_for(shape, patch_rows);
    return shape;
}

std::optional<SharedLayout> layout_for(const GemmConfig& config, const ScheduleShape& shape, const Gpu& gpu) {
    // Leave room for the next kernel's blocks, unless they find empty SMs.
    const int sharers = 2 * shape.clusters * shape.cluster_size() <= gpu.sms ? 1 : config.tiling.blocks_per_sm;
    const int budget = (gpu.shared_bytes_per_block + kReservedSharedBytes) / sharers - kReservedSharedBytes;
    const bool one_tile = shape.grouping == Grouping::kNone && shape.patches == static_cast<u32>(shape.clusters);
    const int useful = one_tile ? std::clamp(ceil_div(shape.k_blocks, shape.split), 2, kMaxStages) : kMaxStages;
    const auto deepest = [&](Buffering buffering) {
        buffering.stages = std::min(useful, budget / StageLayout(config).tile_bytes);
        while (buffering.stages > 0 && lay_out(config, buffering, shape.split).bytes > budget) {
            --buffering.stages;
        }
        return buffering;
    };
    Buffering buffering = deepest({});
    if (shape.split > 1) {
        const Buffering overlaid = deepest({.inbox_over_tiles = true});
        // The round of signals costs less than a stage when there are few.
        if (buffering.stages < std::min(overlaid.stages, std::max(overlaid.stages - 1, 6))) {
            buffering = overlaid;
        }
    }
    while (!config.tiling.skinny() && buffering.store_buffers < 4) {
        Buffering more = buffering;
        more.store_buffers *= 2;
        if (lay_out(config, more, shape.split).bytes > budget) {
            break;
        }
        buffering = more;
    }
    if (buffering.stages < 2) {
        return std::nullopt;
    }
    return lay_out(config, buffering, shape.split);
}

cuda::LaunchShape helper_launch(std::int64_t wanted_blocks, int threads, const Request& request, const Gpu& gpu) {
    constexpr int kBlocksPerSm = 8;
    return {.blocks = static_cast<int>(
                std::min<std::int64_t>(wanted_blocks, resident_clusters(1, kBlocksPerSm, request, gpu))),
            .threads = threads,
            .dependent = request.pdl};
}

std::optional<RepackStep> repack_step(Access access, int matrices, int rows, Plan& plan, const Gpu& gpu) {
    if (access == Access::kDirect || access == Access::kTransposed) {
        return std::nullopt;
    }
    const Request& request = plan.request;
    const std::int64_t k = groups_k(request.grouping) ? std::int64_t{request.k_group_blocks} * kKGroupBlock : request.k;
    RepackStep step{.config = {.element_bytes = bytes_of(request.a), .transposes = access == Access::kRepackTransposed},
                    .scratch_offset = plan.scratch_bytes,
                    .row_bytes = round_up(k * bytes_of(request.a), 32),
                    .matrices = matrices};
    const i64 tiles = step.config.transposes ? step.config.tiles(request.k, rows) : step.config.tiles(rows, request.k);
    step.launch = helper_launch(matrices * tiles, RepackConfig::kThreads, request, gpu);
    plan.scratch_bytes += round_up(static_cast<std::size_t>(step.row_bytes) * rows * matrices, 256);
    return step;
}

void add_preparation(Plan& plan, const Gpu& gpu) {
    const Request& request = plan.request;
    if (groups_k(request.grouping)) {
        plan.k_table =
            helper_launch(ceil_div(request.groups, KTableParams::kWarps), 32 * KTableParams::kWarps, request, gpu);
        plan.scratch_bytes = round_up(request.groups * sizeof(KGroup), 256);
    }
    plan.repack_a = repack_step(request.a_access, a_matrices(request.grouping, request.groups), request.m, plan, gpu);
    plan.repack_b = repack_step(request.b_access, b_matrices(request.grouping, request.groups), request.n, plan, gpu);
}

bool honours_tile_multiples(const Plan& plan, const Request& request) {
    return plan.schedule.tile_m % request.tile_multiple_m == 0 && plan.schedule.tile_n % request.tile_multiple_n == 0;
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
    const std::optional<SharedLayout> layout = layout_for(plan.config, plan.schedule, gpu);
    if (!layout) {
        return std::nullopt;
    }
    plan.layout = *layout;
    add_preparation(plan, gpu);
    if (request.constant_weights && !plan.repack_b && request.grouping == Grouping::kNone &&
        choice.sharing == Sharing::kNone) {
        plan.preload_blocks = layout->buffering.stages;
    }
    plan.b_policy = request.m <= schedule->patch_m() ? CachePolicy::kEvictFirst : CachePolicy::kNormal;
    if (plan.config.can_accumulate()) {
        const int blocks = std::max(1, request.k_blocks() / request.groups / choice.split);
        plan.prefetch_rows = round_up(ceil_div(choice.tiling.m(), blocks), kWarpRows);
    }
    // An output that cannot stay in L2 should not push the operands out.
    if (std::int64_t{request.m} * request.n * bytes_of(request.d) * (groups_k(request.grouping) ? request.groups : 1) >
        gpu.l2_bytes) {
        plan.d_policy = CachePolicy::kEvictFirst;
    }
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
            consider({.tiling = tiling, .residents = residents, .sharing = Sharing::kA});
            consider({.tiling = tiling, .residents = residents, .sharing = Sharing::kB});
        }
    }
    // The multiples are a wish: they are dropped when no tiling meets them.
    const auto honours = [&](const Plan& plan) { return honours_tile_multiples(plan, request); };
    if (std::ranges::any_of(plans, honours)) {
        std::erase_if(plans, std::not_fn(honours));
    }
    std::ranges::stable_sort(plans, {}, &Plan::estimated_us);
    return plans;
}

}  // namespace gemmsmith::plan
