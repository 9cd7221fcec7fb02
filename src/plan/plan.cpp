#include "plan/plan.h"

#include <algorithm>
#include <functional>

#include "plan/catalogue.h"
#include "plan/cost_model.h"

namespace gemmsmith::plan {
namespace {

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

std::optional<ScheduleShape> schedule_for(const Choice& choice, const Request& request, const Gpu& gpu) {
    const Tiling& tiling = choice.tiling;
    ScheduleShape shape{.m = request.m,
                        .n = request.n,
                        .k_blocks = request.k_blocks(),
                        .tile_m = tiling.m(),
                        .tile_n = tiling.n(),
                        .split = choice.split,
                        .split_reciprocal = ceil_div(1 << 16, choice.split),
                        .sharing = choice.sharing};
    const std::int64_t patches = std::int64_t{shape.patch_rows()} * shape.patch_columns();
    const int resident = resident_clusters(shape.cluster_size(), tiling.blocks_per_sm, request, gpu);
    if (resident == 0 || patches > INT32_MAX || (tiling.defers_store && request.k == 0)) {
        return std::nullopt;
    }
    if (choice.split > 1 && (!tiling.can_split() || choice.sharing != Sharing::kNone || choice.split > shape.k_blocks ||
                             patches > resident)) {
        return std::nullopt;
    }
    // Each block of a pair loads half of the shared tile, which must be whole groups of the swizzle's 8 rows.
    if ((choice.sharing == Sharing::kA &&
         (tiling.m() % 16 != 0 || request.m <= tiling.m() / 2 || request.n <= tiling.n())) ||
        (choice.sharing == Sharing::kB &&
         (tiling.n() % 16 != 0 || request.n <= tiling.n() / 2 || request.m <= tiling.m()))) {
        return std::nullopt;
    }
    shape.clusters = static_cast<int>(std::min<std::int64_t>(patches, resident));
    const int bands = ceil_div(shape.patch_rows(), std::max(1, 2048 / shape.patch_m()));
    shape.band = ceil_div(shape.patch_rows(), bands);
    return shape;
}

std::optional<SharedLayout> layout_for(const GemmConfig& config, const ScheduleShape& shape, const Gpu& gpu) {
    const int budget =
        (gpu.shared_bytes_per_block + kReservedSharedBytes) / config.tiling.blocks_per_sm - kReservedSharedBytes;
    const auto deepest = [&](Buffering buffering) {
        buffering.stages = std::min(kMaxStages, budget / StageLayout(config).tile_bytes);
        while (buffering.stages > 0 && lay_out(config, buffering, shape.split).bytes > budget) {
            --buffering.stages;
        }
        return buffering;
    };
    Buffering buffering = deepest({});
    if (shape.split > 1) {
        const Buffering overlaid = deepest({.inbox_over_tiles = true});
        const int wanted = std::min(overlaid.stages - 1, ceil_div(shape.k_blocks, shape.split));
        if (buffering.stages < std::max(wanted, 4)) {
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

std::optional<RepackStep> repack_step(Access access, int rows, DType type, const Request& request, const Gpu& gpu,
                                      std::size_t& scratch_bytes) {
    if (access == Access::kDirect) {
        return std::nullopt;
    }
    constexpr int kBlocksPerSm = 8;
    RepackStep step{.config = {.element_bytes = bytes_of(type), .transposes = access == Access::kRepackTransposed},
                    .scratch_offset = scratch_bytes,
                    .row_bytes = round_up(std::int64_t{request.k} * bytes_of(type), 32)};
    const i64 tiles = step.config.transposes ? step.config.tiles(request.k, rows) : step.config.tiles(rows, request.k);
    step.launch = {.blocks = static_cast<int>(std::min<i64>(tiles, resident_clusters(1, kBlocksPerSm, request, gpu))),
                   .threads = RepackConfig::kThreads,
                   .dependent = request.pdl};
    scratch_bytes += round_up(rows * step.row_bytes, 256);
    return step;
}

bool honours_tile_multiples(const Plan& plan, const Request& request) {
    return plan.schedule.tile_m % request.tile_multiple_m == 0 && plan.schedule.tile_n % request.tile_multiple_n == 0;
}

}  // namespace

std::optional<Plan> plan_with(const Choice& choice, const Request& request, const Gpu& gpu) {
    const std::optional<ScheduleShape> schedule = schedule_for(choice, request, gpu);
    if (!schedule) {
        return std::nullopt;
    }
    Plan plan;
    plan.config = {.tiling = choice.tiling, .a = request.a, .b = request.b, .d = request.d, .store = request.store};
    plan.schedule = *schedule;
    const std::optional<SharedLayout> layout = layout_for(plan.config, plan.schedule, gpu);
    if (!layout) {
        return std::nullopt;
    }
    plan.layout = *layout;
    plan.repack_a = repack_step(request.a_access, request.m, request.a, request, gpu, plan.scratch_bytes);
    plan.repack_b = repack_step(request.b_access, request.n, request.b, request, gpu, plan.scratch_bytes);
    plan.head_start = {.preload_blocks = request.constant_weights && !plan.repack_b ? layout->buffering.stages : 0,
                       .trigger = 3,
                       .extras = 1};
    plan.b_policy = schedule->patch_rows() == 1 ? CachePolicy::kEvictFirst : CachePolicy::kNormal;
    plan.launch = {.blocks = schedule->clusters * schedule->cluster_size(),
                   .threads = choice.tiling.threads(),
                   .cluster = schedule->cluster_size(),
                   .shared_bytes = layout->bytes,
                   .dependent = request.pdl};
    plan.estimated_us = estimate_us(plan, gpu);
    return plan;
}

std::vector<Plan> ranked_plans(const Request& request, const Gpu& gpu) {
    std::vector<Plan> plans;
    const auto consider = [&](const Choice& choice) {
        if (const std::optional<Plan> plan = plan_with(choice, request, gpu)) {
            plans.push_back(*plan);
        }
    };
    for (const Tiling& tiling : tilings_for(request)) {
        for (int split = 1; split <= kMaxClusterSize; ++split) {
            consider({.tiling = tiling, .split = split});
        }
        consider({.tiling = tiling, .sharing = Sharing::kA});
        consider({.tiling = tiling, .sharing = Sharing::kB});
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
