#include "backends/sm90/step_plan.h"

#include <algorithm>

#include "backends/sm90/cost_constants.h"
#include "backends/sm90/tilings.h"

namespace gemmsmith::sm90 {
namespace {

using launch::smooth_max;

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
    in_sets_of(2, wide(128, 64)), in_sets_of(1, wide(128, 96)), in_sets_of(1, wide(128, 128)), in_sets_of(1, wide(192, 64)),
});

// With a scale for each row of b, the registers for those rule out a width of 128.
constexpr auto kRowTilings = std::to_array<Tiling>({
    few_rows(8), few_rows(16), few_rows(32), in_sets_of(1, wide(64, 64)).ctas_per_sm(2),
    in_sets_of(1, wide(128, 64)), in_sets_of(1, wide(128, 96)), in_sets_of(1, wide(192, 64)),
});

constexpr auto kFp4StepTilings = std::to_array<Tiling>({
    few_rows(8), few_rows(16), few_rows(32), few_rows(64), in_sets_of(1, swap_ab(64, 128)), in_sets_of(1, swap_ab(96, 128)),
});

constexpr auto kWidenedTilings = std::to_array<Tiling>({
    wide(128, 128), wide(192, 192), wide(128, 256).overlap_epilogue(),
});
// clang-format on

// The GEMM that stands by for a widened one rarely runs, so one tiling does.
constexpr Tiling kGuardedTiling = in_sets_of(1, wide(128, 64));
constexpr Tiling kGuardedFp4Tiling = in_sets_of(1, swap_ab(64, 128));

// In nanoseconds.
struct StepCosts {
    // Of the issue slots, for one warpgroup's step.
    double step = 6;
    double column = 0.55;          // for each row of the right operand, with 32 x 32 blocks on the right
    double swapped_column = 0.75;  // with them on the left
    double row_column = 1.1;       // with a scale for each row on both sides
    double fp4_step = 12;
    // The same for a block of K.
    double block = 10;
    double copied_scale = 0.2;  // for each row
    double unpacked_scale = 0.3;

    // A warpgroup's latency.
    double alone = 1.1;  // over its share of the issue slots
    double group = 10;   // for each wait
    double loader = 100;  // the scale loader's, for a block of K
    double loaded_scale = 0.5;
    double unpacker = 100;
    double unpacker_scale = 1;
    double refill = 1000;  // from a stage's release until it is full again

    double start = 100;
    double unpacking_start = 100;
    double tile = 400;
    double stored_kilobyte = 12;
    double swapped_kilobyte = 20;  // more, for a swap-AB tile
    double crowded = 0.3;
    double split_share = 1;
    double second_cta = 100;
    double memory_share = 1;
    double multicast = 0.01;
};
constexpr StepCosts kCosts;

double column_ns(const GemmConfig& config) {
    if (config.b.has_row_scales()) {
        return kCosts.row_column;
    }
    return config.tiling.swap_ab() ? kCosts.swapped_column : kCosts.column;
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
    const Tiling& tiling = config.tiling;
    const ScheduleShape& shape = plan.schedule;
    constexpr int kSteps = kScaleBlock / kMxScaleBlock;
    const int groups = 2 * kSteps / tiling.partials;
    const double scales = tiling.m() + config.segments();
    const double packed = (plan.request.a.has_packed_scales() ? tiling.m() : 0) +
                          (plan.request.b.has_packed_scales() ? config.segments() : 0);

    const double warpgroup = kSteps * (kCosts.step + column_ns(config) * tiling.width + (config.fp4() ? kCosts.fp4_step : 0));
    const double sm_block = work.busy_warpgroups * warpgroup + kCosts.block + kCosts.copied_scale * (scales - packed) +
                            kCosts.unpacked_scale * packed;
    const bool refills = work.tiles_per_cta * work.k_blocks > plan.layout.buffering.stages;
    const double cta_block =
        smooth_max({kCosts.alone * warpgroup + groups * kCosts.group,
                    kCosts.loader + kCosts.loaded_scale * (scales - packed),
                    packed > 0 ? kCosts.unpacker + kCosts.unpacker_scale * packed : 0,
                    refills ? (kCosts.refill + sm_block) / plan.layout.buffering.stages : 0});

    const double kilobytes = work.stored_rows * tiling.n() * config.d_bytes() / 1024;
    const double stores =
        std::max(0.0, work.tiles_per_cta - 1) *
        (kCosts.tile + kilobytes * (kCosts.stored_kilobyte + (tiling.swap_ab() ? kCosts.swapped_kilobyte : 0)));
    const bool is_crowded = shape.split_k > 2 && tiling.max_ctas_per_sm > work.ctas_on_sm &&
                            2 * shape.clusters > gpu.cluster_capacity.at(shape.split_k);
    const double slowness = 1 + (is_crowded ? kCosts.crowded : 0) + (shape.multicast != Multicast::kNone ? kCosts.multicast : 0);
    return {.fixed = kCosts.split_share * general.fixed +
                     (kCosts.start + (packed > 0 ? kCosts.unpacking_start : 0) + (work.ctas_on_sm > 1 ? kCosts.second_cta : 0)) / 1000,
            .sm = (slowness * work.tiles_on_sm * work.k_blocks * sm_block + stores) / 1000,
            .latency = (work.tiles_per_cta * work.k_blocks * cta_block + stores) / 1000,
            .memory = kCosts.memory_share * general.memory,
            .l2 = general.l2};
}

}  // namespace gemmsmith::sm90
