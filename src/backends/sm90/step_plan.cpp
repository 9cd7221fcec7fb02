#include "backends/sm90/step_plan.h"

#include <algorithm>

#include "backends/sm90/tilings.h"

namespace gemmsmith::sm90 {
namespace {

constexpr int kSteps = kScaleBlock / kMxScaleBlock;

// Each of the two sets of partials is for this many steps.
constexpr TilingBuilder in_sets_of(int steps, const TilingBuilder& tiling) {
    return tiling.unroll_k(2).with(&Tiling::partials, 2 * steps);
}

constexpr TilingBuilder few_rows(int m) {
    return in_sets_of(m <= 16 ? 4 : (m <= 32 ? 2 : 1), swap_ab(m, 64)).ctas_per_sm(2);
}

// clang-format off
constexpr auto kBlockTilings = std::to_array<Tiling>({
    few_rows(8), few_rows(16), few_rows(32), in_sets_of(1, wide(64, 64)).ctas_per_sm(2),
    in_sets_of(2, wide(128, 64)), in_sets_of(1, wide(128, 96)), in_sets_of(1, wide(128, 128)),
    in_sets_of(1, wide(192, 64)),
});

// With a scale for each row of b, a width of 128 has too few registers, and one of 96 gains nothing.
constexpr auto kRowTilings = std::to_array<Tiling>({
    few_rows(8), few_rows(16), few_rows(32), in_sets_of(1, wide(64, 64)).ctas_per_sm(2),
    in_sets_of(1, wide(128, 64)), in_sets_of(1, wide(192, 64)),
});

constexpr auto kFp4StepTilings = std::to_array<Tiling>({
    few_rows(8), few_rows(16), few_rows(32), few_rows(64),
    in_sets_of(1, swap_ab(64, 128)), in_sets_of(1, swap_ab(96, 128)),
});

constexpr auto kWidenedTilings = std::to_array<Tiling>({
    wide(128, 128), wide(192, 192), wide(128, 256).overlap_epilogue(),
});
// clang-format on

// The GEMM that stands by for a widened one rarely runs, so one tiling does.
constexpr Tiling kGuardedTiling = in_sets_of(1, wide(128, 64));
constexpr Tiling kGuardedFp4Tiling = in_sets_of(1, swap_ab(64, 128));

// In nanoseconds, or as a factor. They are a least-squares fit to 1035 forced plans of 136 dense and masked GEMMs on an
// H200. Among those plans the pick is 1% slower than the best on average, and 13% at worst.
struct StepCosts {
    // Of the issue slots, for one warpgroup's step.
    double step = 8.17;
    double column = 0.473;          // for each row of the right operand, with 32 x 32 blocks on the right
    double swapped_column = 0.776;  // with them on the left
    double row_column = 0.943;      // with a scale for each row on both sides
    double fp4_step = 17;
    // The same for a block of K.
    double block = 34;
    double copied_scale = 0.14;  // for each row
    double unpacked_scale = 0.0461;

    // A warpgroup's latency.
    double alone = 1.44;  // over its share of the issue slots
    double group = 2.68;  // for each wait
    double loader = 129;  // the scale loader's, for a block of K
    double loaded_scale = 0.65;
    double unpacker = 160;
    double unpacker_scale = 0.201;
    double refill = 1030;  // from a stage's release until it is full again

    // Once for a launch, beyond what the cost model has.
    double start = 480;
    double unpacking_start = 405;
    double second_cta = 161;

    // Between two tiles.
    double tile = 267;
    double stored_kilobyte = 28.2;
    double swapped_kilobyte = 14.2;  // more, for a swap-AB tile

    // Shares by which the SM's time grows.
    double crowded = 0.658;  // when clusters of three or more may double up on an SM
    double multicast = 0.016;
};
constexpr StepCosts kCosts;

// The issue slots that a warpgroup takes for a block of K.
double warpgroup_ns(const GemmConfig& config) {
    const double blocks_column = config.tiling.swap_ab() ? kCosts.swapped_column : kCosts.column;
    const double column = config.b.has_row_scales() ? kCosts.row_column : blocks_column;
    return kSteps * (kCosts.step + column * config.tiling.width + (config.fp4() ? kCosts.fp4_step : 0));
}

double stores_ns(const GemmConfig& config, const Workload& work) {
    const double kilobytes = work.stored_rows * config.tiling.n() * config.d_bytes() / 1024;
    const double kilobyte = kCosts.stored_kilobyte + (config.tiling.swap_ab() ? kCosts.swapped_kilobyte : 0);
    return std::max(0.0, work.tiles_per_cta - 1) * (kCosts.tile + kilobytes * kilobyte);
}

double slowness_of(const GemmPlan& plan, const Gpu& gpu, const Workload& work) {
    const ScheduleShape& shape = plan.schedule;
    const bool is_crowded = shape.split_k > 2 && plan.config.tiling.max_ctas_per_sm > work.ctas_on_sm &&
                            2 * shape.clusters > gpu.cluster_capacity.at(shape.split_k);
    return 1 + (is_crowded ? kCosts.crowded : 0) + (shape.multicast != Multicast::kNone ? kCosts.multicast : 0);
}

}  // namespace

std::span<const Tiling> step_tilings(const GemmConfig& variant) {
    if (!variant.scaled()) {
        return kWidenedTilings;
    }
    if (variant.guarded) {
        return {variant.fp4() ? &kGuardedFp4Tiling : &kGuardedTiling, 1};
    }
    if (variant.fp4()) {
        return kFp4StepTilings;
    }
    return variant.b.has_row_scales() ? std::span<const Tiling>(kRowTilings) : kBlockTilings;
}

Estimate step_estimate(const GemmPlan& plan, const Gpu& gpu, const Workload& work, const Estimate& general) {
    const GemmConfig& config = plan.config;
    const int stages = plan.layout.buffering.stages;
    const int groups = 2 * kSteps / config.tiling.partials;
    const int words = (plan.request.a.has_packed_scales() ? config.tiling.m() : 0) +
                      (plan.request.b.has_packed_scales() ? config.segments() : 0);
    const int floats = config.tiling.m() + config.segments() - words;

    const double sm_block = work.busy_warpgroups * warpgroup_ns(config) + kCosts.block + kCosts.copied_scale * floats +
                            kCosts.unpacked_scale * words;
    const double cta_block = launch::smooth_max(
        {kCosts.alone * warpgroup_ns(config) + groups * kCosts.group, kCosts.loader + kCosts.loaded_scale * floats,
         words > 0 ? kCosts.unpacker + kCosts.unpacker_scale * words : 0,
         work.tiles_per_cta * work.k_blocks > stages ? (kCosts.refill + sm_block) / stages : 0});
    const double start =
        kCosts.start + (words > 0 ? kCosts.unpacking_start : 0) + (work.ctas_on_sm > 1 ? kCosts.second_cta : 0);
    const double stores = stores_ns(config, work);
    return {.fixed = general.fixed + start / 1000,
            .sm = (slowness_of(plan, gpu, work) * work.tiles_on_sm * work.k_blocks * sm_block + stores) / 1000,
            .latency = (work.tiles_per_cta * work.k_blocks * cta_block + stores) / 1000,
            .memory = general.memory,
            .l2 = general.l2};
}

}  // namespace gemmsmith::sm90
