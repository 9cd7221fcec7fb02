#include "backends/sm90/plan.h"

#include <algorithm>
#include <cmath>

#include "backends/sm90/cost_model.h"
#include "backends/sm90/slot_plan.h"
#include "backends/sm90/widening.h"
#include "launch/fields.h"
#include "launch/planning.h"

namespace gemmsmith::sm90 {
namespace {

using launch::Request;

constexpr int kFewRows = 32;                  // up to this m, a GEMM's time is that of streaming its weights
constexpr int kMostStreamedBlocks = 1 << 20;  // keeps stream-K's cuts within 32 bits

Schedule schedule_of(Grouping kind) {
    switch (kind) {
        case Grouping::kNone:
            return Schedule::kDense;
        case Grouping::kBatch:
            return Schedule::kBatch;
        case Grouping::kSymmetric:
            return Schedule::kSymmetric;
        case Grouping::kSummed:
            return Schedule::kSummed;
        case Grouping::kSlots:
            return Schedule::kSlots;
        case Grouping::kSummedSlots:
            return Schedule::kSummedSlots;
        default:
            return groups_k(kind) ? Schedule::kKGroups : Schedule::kRowGroups;
    }
}

bool is_possible(const Choice& choice, const GemmConfig& config, const Request& request) {
    const Tiling& tiling = choice.tiling;
    if (choice.ctas_per_sm > tiling.max_ctas_per_sm) {
        return false;
    }
    // The FP4 mainloops round differently, so a deterministic call may use only one of them.
    if (config.fp4() && request.deterministic && !config.folds_in_registers() && !config.has_step_scales()) {
        return false;
    }
    if (config.tiling.overlaps_epilogue && request.k == 0) {
        return false;
    }
    if (tiling.streams_k && (request.deterministic || !request.has_optional_workspace || request.k_blocks() < 2 ||
                             request.k_blocks() > kMostStreamedBlocks)) {
        return false;
    }
    if (config.a_gathered && tiling.swap_ab()) {
        return false;
    }
    // All of a CTA's tiles share its resident a.
    if (config.has_prologue() && (!tiling.swap_ab() || tiling.warpgroups > 1 || request.m > tiling.m())) {
        return false;
    }
    if (choice.split_k > 1) {
        return config.can_split_k() && !request.deterministic && choice.multicast == Multicast::kNone &&
               choice.split_k <= request.k_blocks();
    }
    if (choice.multicast == Multicast::kNone) {
        return true;
    }
    if (groups_rows(request.grouping) != (choice.multicast == Multicast::kEither)) {
        return false;
    }
    if (choice.multicast == Multicast::kB) {
        return config.can_multicast_b() && request.n >= tiling.n() && request.m > tiling.m();
    }
    return config.can_multicast_a() && (choice.multicast == Multicast::kA || config.can_multicast_b()) &&
           request.m >= tiling.m() && request.n > tiling.n();
}

// For groups of rows only the kernel knows the tile count, so true merely allows it to split its tail wave.
bool gains_by_tail_split(ScheduleShape shape) {
    constexpr int kLeastKBlocks = 4;  // the fewest that were measured to gain
    shape.splits_tail = shape.k_blocks >= kLeastKBlocks;
    return groups_rows(shape.grouping) ? shape.splits_tail : TailWave(shape, shape.cluster_tiles).is_split();
}

// Spends a CTA's shared memory on stages first, and the rest on store buffers. Nothing if two stages do not fit.
std::optional<SharedLayout> layout_for(const GemmPlan& plan, const Gpu& gpu) {
    const GemmConfig& config = plan.config;
    const ScheduleShape& shape = plan.schedule;
    const auto layout_of = [&](const Buffering& buffering) {
        return lay_out(config, buffering, shape.split_k, plan.resident_a);
    };
    // Leave room for the next kernel's CTAs, unless they will find idle SMs.
    const int ctas =
        2 * shape.clusters <= gpu.cluster_capacity.at(shape.cluster_size()) ? 1 : config.tiling.max_ctas_per_sm;
    const int budget = shared_budget(ctas, gpu);
    const bool one_tile = shape.grouping == Grouping::kNone && shape.cluster_tiles == static_cast<u32>(shape.clusters);
    const int tile_stages = ceil_div(shape.k_blocks, shape.split_k) + config.c_stages();
    const int useful = one_tile ? std::clamp(tile_stages, 2, kMaxStages) : kMaxStages;
    const auto deepest = [&](Buffering buffering) {
        buffering.stages = std::min(useful, budget / StageLayout(config).tile_bytes);
        while (buffering.stages > 0 && layout_of(buffering).bytes > budget) {
            --buffering.stages;
        }
        return buffering;
    };
    Buffering buffering = deepest({.store_buffers = config.least_store_buffers()});
    if (shape.split_k > 1 && !config.loads_c_by_tma()) {  // c waits in a stage during the reduction
        const Buffering aliased = deepest({.reduction_aliases_tiles = true});
        // A reduction buffer that aliases the stages costs one more cluster barrier, which pays only if it makes room
        // for two more stages, or for one more where there are fewer than six.
        if (buffering.stages < std::min(aliased.stages, std::max(aliased.stages - 1, 6))) {
            buffering = aliased;
        }
    }
    while (!config.tiling.swap_ab() && buffering.store_buffers < 4) {
        Buffering more = buffering;
        more.store_buffers *= 2;
        if (layout_of(more).bytes > budget) {
            break;
        }
        buffering = more;
    }
    if (buffering.stages < 2) {
        return std::nullopt;
    }
    return layout_of(buffering);
}

// After a late PDL trigger, the next kernel's CTAs crowd onto the first SMs that are free. What that costs grows with
// the work of a CTA.
bool can_trigger_late(const GemmPlan& plan) {
    constexpr double kMostCtaBytes = 288 * 1024;  // from sweeps on an H200
    const ScheduleShape& shape = plan.schedule;
    const int tiles = ceil_div(shape.cluster_tiles, shape.clusters);
    const double bytes =
        1.0 * tiles * shape.tile_n * ceil_div(shape.k_blocks, shape.split_k) * plan.config.b_row_bytes();
    if (tiles > 1) {
        return bytes <= kMostCtaBytes / 2;  // CTAs then also finish at different times
    }
    return plan.choice.ctas_per_sm == plan.config.tiling.max_ctas_per_sm || bytes <= kMostCtaBytes;
}

// Memory idles for about a microsecond between two kernels. Prefetching more than fills that gap delays the first
// loads, and so does as long a prefetch where the SMs are the limit, as with many rows.
void add_early_loads(GemmPlan& plan, const Gpu& gpu) {
    constexpr int kPrefetchedRowBytes = 512;
    constexpr double kGapUs = 1.5;
    const Request& request = plan.request;
    const int row_bytes = plan.config.b_row_bytes();
    const bool fits_gap = 1.0 * request.n * plan.schedule.k_blocks * row_bytes < kGapUs * gpu.memory_bytes_per_us;
    const bool streams = request.m <= 2 * kMmaRows && !plan.config.fp4();
    const bool late = streams && !fits_gap && can_trigger_late(plan);
    // A prologue that quantises runs sooner with a short prefetch and a late trigger, by up to 1.5 us on an H200.
    const bool preloads =
        request.constant_weights && (!plan.config.has_prologue() || request.prologue == PrologueKind::kGate);
    plan.preload_blocks = preloads ? plan.layout.buffering.stages : 0;
    // The estimate depends on this, so it must ignore PDL and constant_weights: neither may change the choice, and so
    // the bits.
    plan.prefetch_blocks = fits_gap || late || (streams && request.m <= kFewRows) ? kPrefetchedRowBytes / row_bytes : 0;
    // FP4 is dequantised more slowly than it arrives, so only its first loads gain. The counts are from an H200.
    if (plan.config.fp4() && request.m <= kFewRows && plan.config.tiling.max_ctas_per_sm > 1) {
        plan.prefetch_blocks = fits_gap || plan.choice.ctas_per_sm > 1 ? 2 : 4;
    }
    plan.prefetch_fills_gap = plan.prefetch_blocks > 0;
    plan.pdl_trigger_late = late && plan.pdl_trigger && request.pdl && !preloads;
}

// Sets the prefetches, early loads and L2 policies, none of which changes a result.
void add_memory_hints(GemmPlan& plan, const Gpu& gpu) {
    const Request& request = plan.request;
    const ScheduleShape& shape = plan.schedule;
    if (!plan.preparation.repack_b && shape.grouping == Grouping::kNone) {
        if (shape.multicast == Multicast::kNone) {
            add_early_loads(plan, gpu);
        }
        // Two blocks still bring the first stage sooner: by up to 6% of a GEMM with 256 rows, on an H100.
        if (!plan.prefetch_fills_gap && !plan.config.fp4()) {
            plan.prefetch_blocks = 2;
        }
    }
    // With a constant layout, groups too know their first tile before the previous kernel has ended.
    if (!plan.preparation.repack_b && request.constant_layout && request.constant_weights &&
        shape.multicast == Multicast::kNone) {
        plan.preload_blocks = plan.layout.buffering.stages;
    }
    if (plan.config.can_accumulate()) {
        // Prefetch d during the second half of the mainloop, so that it spends less time in L2.
        const int blocks = std::max(1, shape.k_blocks / (groups_k(shape.grouping) ? shape.groups : 1) / shape.split_k);
        plan.prefetch_rows = smaller(shape.tile_m, round_up(ceil_div(2 * shape.tile_m, blocks), kWarpRows));
    }

    // With so short a K, writing d is the limit. Clearing the padding meanwhile then costs 8% more on an H100.
    plan.clears_padding_last = plan.config.has_padding() && shape.k_blocks <= 4;
    // The warp that would clear it meanwhile is needed for every stage.
    plan.clears_padding_last |= plan.config.has_padding() && plan.config.has_step_scales() &&
                                (request.a.has_packed_scales() || request.b.has_packed_scales());

    // Weights that are read once, and an output that cannot stay in L2, should not push out what is read again.
    const bool few_rows = plan.config.tiling.swap_ab() && request.expected_rows > 0;
    if ((few_rows ? request.expected_rows : request.m) <= shape.cluster_tile_m()) {
        plan.b_policy = CachePolicy::kEvictFirst;
    }
    const int outputs = groups_k(request.grouping) || is_batch(request.grouping) ? request.groups : 1;
    if (std::int64_t{request.m} * request.n * outputs * plan.config.d_bytes() > gpu.l2_bytes) {
        plan.d_policy = CachePolicy::kEvictFirst;
    }
}

// Tiles come from a counter if there are several waves of them, and each lasts long enough to hide the counter's
// latency.
int lead_blocks_for(const GemmPlan& plan, const Gpu& gpu) {
    // From the tile loader's request until it has the next tile. With groups of rows that includes a search of the
    // layout, and their tiles can be far shorter than the mean.
    const double lead_us = groups_rows(plan.request.grouping) ? 5 : 1.5;
    // Joining and leaving the counter cost a GEMM of 10 us up to 20% on an H200, and nothing from about 25 us on.
    constexpr double kLeastUs = 40;
    if (plan.estimated_us < kLeastUs || !plan.config.can_count_tiles(plan.request.grouping) ||
        plan.schedule.split_k > 1 || plan.request.k == 0 || !plan.request.has_optional_workspace) {
        return 0;
    }
    const Workload work = workload_of(plan, gpu);
    const double tile_us = plan.estimated_us / work.tiles_per_cta;
    if (work.tiles <= plan.launch.ctas || tile_us < 2.5 * lead_us) {
        return 0;
    }
    return static_cast<int>(std::ceil(work.k_blocks * lead_us / tile_us));
}

// Corrects the estimates of swap-AB plans inside an expert layer, from layers of 8 to 512 experts on an H200.
void adjust_to_expert_layer(std::vector<GemmPlan>& plans) {
    // The cost model is fitted to GEMMs that follow each other, where one CTA per SM leaves room for the next GEMM to
    // set up. Here a small kernel comes next, and two CTAs per SM stream the weights faster.
    constexpr double kTwoCtasRatio = 0.97;
    // A router's counts scatter more widely than the model's. Once the mean fills half a tile, many experts need a
    // second one, which reads their weights again.
    constexpr double kOverflowSlowness = 0.3;
    for (GemmPlan& plan : plans) {
        Choice single = plan.choice;
        single.ctas_per_sm = 1;
        const auto twin = std::ranges::find(plans, single, &GemmPlan::choice);
        if (plan.choice.ctas_per_sm == 2 && plan.config.tiling.swap_ab() && twin != plans.end()) {
            plan.estimated_us = std::min(plan.estimated_us, kTwoCtasRatio * twin->estimated_us);
        }
    }
    for (GemmPlan& plan : plans) {
        if (plan.config.tiling.swap_ab()) {
            const double fill = std::clamp(1.0 * plan.request.mean_rows() / plan.schedule.tile_m, 0.5, 1.0);
            plan.estimated_us *= 1 + kOverflowSlowness * (fill - 0.5);
        }
    }
}

// A prologue must not change the result, and the order of the sums depends on the split.
void keep_split_of_plain_gemm(std::vector<GemmPlan>& plans, Request request, const Gpu& gpu) {
    request.prologue = PrologueKind::kNone;
    const int split_k = ranked_plans(request, gpu).front().choice.split_k;
    std::erase_if(plans, [&](const GemmPlan& plan) { return plan.choice.split_k != split_k; });
}

}  // namespace

GemmConfig config_for(const Request& request, const Tiling& tiling) {
    return GemmConfig{.tiling = tiling,
                      .a = request.a,
                      .b = request.b,
                      .prologue = request.prologue,
                      .epilogue = request.epilogue,
                      .store = request.store,
                      .schedule = schedule_of(request.grouping),
                      .a_transposed = request.a_access == launch::Access::kTransposed,
                      .b_transposed = request.b_access == launch::Access::kTransposed,
                      .a_gathered = request.a_access == launch::Access::kGathered}
        .canonical();
}

std::optional<GemmPlan> plan_with(const Choice& choice, const Request& request, const Gpu& gpu) {
    if (has_slots(request.grouping)) {
        return slot_plan(choice, request, gpu);
    }
    if (choice.widens) {
        return widened_plan(choice, request, gpu);
    }
    const GemmConfig config = config_for(request, choice.tiling);
    if (!is_possible(choice, config, request)) {
        return std::nullopt;
    }
    const std::optional<ScheduleShape> schedule =
        launch::schedule_for({.tile_m = choice.tiling.m(),
                              .tile_n = choice.tiling.n(),
                              .split_k = choice.split_k,
                              .split_reciprocal = ceil_div(1 << 16, choice.split_k),
                              .multicast = choice.multicast},
                             choice.ctas_per_sm, request, gpu);
    if (!schedule) {
        return std::nullopt;
    }
    GemmPlan plan{.request = request, .choice = choice, .config = config, .schedule = *schedule};
    plan.schedule.splits_tail = plan.config.can_split_tail() && gains_by_tail_split(plan.schedule);
    if (choice.tiling.streams_k) {
        if (schedule->cluster_tiles % schedule->clusters == 0) {
            return std::nullopt;
        }
        plan.schedule.wave_rotation = 0;
    }
    if (config.has_prologue()) {
        plan.resident_a = {.pitch = request.m | 1, .blocks = ceil_div(schedule->k_blocks, choice.split_k)};
        if (i64{plan.resident_a.pitch} * plan.resident_a.blocks * kBlockBytes > gpu.shared_bytes_per_cta) {
            return std::nullopt;
        }
    }
    const std::optional<SharedLayout> layout = layout_for(plan, gpu);
    if (!layout) {
        return std::nullopt;
    }
    plan.layout = *layout;
    plan.pdl_trigger = request.pdl_trigger(gpu.sms);
    plan.preparation = generic::preparation_for(request, gpu);
    add_memory_hints(plan, gpu);
    plan.launch = {.ctas = schedule->clusters * schedule->cluster_size(),
                   .threads = config.threads(),
                   .cluster = schedule->cluster_size(),
                   .shared_bytes = layout->bytes,
                   .dependent = request.pdl};
    plan.estimated_us = estimate(plan, gpu).total();
    plan.lead_blocks = lead_blocks_for(plan, gpu);
    return plan;
}

std::vector<GemmPlan> ranked_plans(const Request& request, const Gpu& gpu) {
    std::vector<GemmPlan> plans;
    const auto consider = [&](const Choice& choice) {
        if (const std::optional<GemmPlan> plan = plan_with(choice, request, gpu)) {
            plans.push_back(*plan);
        }
    };
    for (const Tiling& tiling : tilings_for(config_for(request, {}))) {
        for (int ctas_per_sm = 1; ctas_per_sm <= tiling.max_ctas_per_sm; ++ctas_per_sm) {
            for (int split_k = 1; split_k <= kMaxClusterSize; ++split_k) {
                consider({.tiling = tiling, .ctas_per_sm = ctas_per_sm, .split_k = split_k});
            }
            for (const Multicast multicast : {Multicast::kA, Multicast::kB, Multicast::kEither}) {
                consider({.tiling = tiling, .ctas_per_sm = ctas_per_sm, .multicast = multicast});
            }
        }
    }
    if (request.constant_layout && request.b.is_fp8()) {
        adjust_to_expert_layer(plans);
    }
    if (request.prologue != PrologueKind::kNone && request.grouping == Grouping::kNone && !plans.empty()) {
        keep_split_of_plain_gemm(plans, request, gpu);
    }
    add_widened_plans(plans, request, gpu);
    launch::rank(plans);
    return plans;
}

GemmPlan plan_from_fields(std::string_view fields, const Request& request, const Gpu& gpu) {
    launch::FieldReader read(fields);
    Choice choice;
    launch::for_each_field(choice.tiling, read);
    launch::for_each_field(choice, read);
    std::optional<GemmPlan> plan = plan_with(choice, request, gpu);
    // Any tiling may be tried with a plain epilogue, but a gate and stream-K have only those of the catalogue.
    if (!plan || ((plan->config.swiglu() || choice.tiling.streams_k) &&
                  std::ranges::count(tilings_for(plan->config), choice.tiling) == 0)) {
        launch::refuse_fields(fields, request);
    }
    if (has_slots(request.grouping)) {
        read.require_all_read();
        return *plan;
    }
    ScheduleShape& shape = plan->schedule;
    Buffering buffering = plan->layout.buffering;
    read("wave_rotation", shape.wave_rotation);
    read("splits_tail", shape.splits_tail);
    read("raster_group", shape.raster_group);
    read("stages", buffering.stages);
    read("store_buffers", buffering.store_buffers);
    read("reduction_aliases_tiles", buffering.reduction_aliases_tiles);
    int preload_blocks = plan->preload_blocks;
    read("preload_blocks", preload_blocks);
    read("prefetch_blocks", plan->prefetch_blocks);
    read("pdl_trigger_late", plan->pdl_trigger_late);
    read("clears_padding_last", plan->clears_padding_last);
    read("prefetch_rows", plan->prefetch_rows);
    read("lead_blocks", plan->lead_blocks);
    read("b_policy", plan->b_policy);
    read("d_policy", plan->d_policy);
    read.require_all_read();
    if (buffering.store_buffers < plan->config.least_store_buffers() || shape.raster_group < 1 ||
        shape.wave_rotation < 0 || shape.wave_rotation > shape.clusters ||
        (shape.splits_tail && !plan->config.can_split_tail()) ||
        (buffering.reduction_aliases_tiles && plan->config.loads_c_by_tma()) || plan->lead_blocks < 0 ||
        plan->lead_blocks > shape.k_blocks ||
        (plan->lead_blocks > 0 && (!plan->config.can_count_tiles(request.grouping) || choice.split_k > 1))) {
        launch::refuse_fields(fields, request);
    }
    plan->layout = lay_out(plan->config, buffering, choice.split_k, plan->resident_a);
    plan->preload_blocks = std::min({plan->preload_blocks, preload_blocks, buffering.stages});
    plan->launch.shared_bytes = plan->layout.bytes;
    if (plan->layout.bytes > gpu.shared_bytes_per_cta) {
        fail(ErrorKind::kInvalidArgument, "forced plan: '", fields, "' needs ", plan->layout.bytes,
             " bytes of shared memory. Use fewer stages.");
    }
    return *plan;
}

}  // namespace gemmsmith::sm90
