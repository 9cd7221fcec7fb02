#include "backends/portable/plan.h"

#include <algorithm>
#include <cmath>

#include "backends/generic/preparation.h"
#include "launch/grid.h"

namespace gemmsmith::plan {
namespace {

constexpr PortableTiling kNarrow{.m = 16, .n = 16, .slices = 8, .max_ctas_per_sm = 2};
constexpr PortableTiling kFewRows{.m = 16, .n = 32, .warps_n = 2, .slices = 4, .max_ctas_per_sm = 2};
constexpr PortableTiling kFewRowsWide{.m = 16, .n = 64, .warps_n = 4, .slices = 2, .max_ctas_per_sm = 2};
constexpr PortableTiling kSomeRows{.m = 32, .n = 64, .warps_n = 4, .max_ctas_per_sm = 3};
constexpr PortableTiling kSmall{.m = 64, .n = 64, .warps_m = 2, .warps_n = 2, .max_ctas_per_sm = 2};
constexpr PortableTiling kScaledLarge{.m = 128, .n = 128, .warps_m = 4, .warps_n = 2};
constexpr PortableTiling kPlainLarge{.m = 128, .n = 128, .warps_m = 2, .warps_n = 2, .max_ctas_per_sm = 2};
constexpr PortableTiling kPlainLargest{.m = 128, .n = 256, .warps_m = 2, .warps_n = 4};

bool is_for_serving(const PortableConfig& variant) {
    if (variant.has_fp4()) {
        return variant.a == DType::kE4M3;
    }
    return (variant.a == DType::kE4M3 || variant.a == DType::kBF16) && variant.b == variant.a && !variant.fine_scales &&
           !variant.sums_terms;
}

std::vector<PortableTiling> tilings_for(const PortableConfig& variant) {
    if (variant.sums_terms) {
        return {kFewRows, kSmall};
    }
    const PortableTiling large = variant.scaled() ? kScaledLarge : kPlainLarge;
    if (!is_for_serving(variant)) {
        return {kFewRows, kSmall, large};
    }
    std::vector tilings = {kNarrow, kFewRows, kFewRowsWide, kSomeRows, kSmall, large};
    if (!variant.scaled()) {
        tilings.push_back(kPlainLargest);
    }
    return tilings;
}

PortableConfig config_for(const Request& request, const PortableTiling& tiling) {
    return {.tiling = tiling,
            .a = request.a,
            .b = request.b,
            .fine_scales = is_fp8(request.a) && (request.b == DType::kE2M1 || request.a_scale_k == kMxScaleBlock ||
                                                 request.b_scale_k == kMxScaleBlock),
            .sums_terms = request.grouping == Grouping::kSummed};
}

// The kernel reads only rows along K.
Request along_k(Request request) {
    for (Access* access : {&request.a_access, &request.b_access}) {
        *access = *access == Access::kTransposed ? Access::kRepackTransposed : *access;
    }
    return request;
}

int stages_that_fit(const PortableConfig& config, int ctas_per_sm, const Gpu& gpu) {
    constexpr int kReservedBytes = 1024;  // by the driver, for each block
    const int room = (gpu.shared_bytes_per_cta + kReservedBytes) / ctas_per_sm - kReservedBytes;
    int stages = PortableConfig::kMaxStages;
    while (stages > 0 && config.shared_bytes(stages) > room) {
        --stages;
    }
    return stages;
}

// The tiles that hold results, where the device decides how many there are.
double expected_tiles(const PortablePlan& plan) {
    const Request& request = plan.request;
    const ScheduleShape& shape = plan.schedule;
    if (request.grouping == Grouping::kMasked) {
        const int rows = request.expected_rows > 0 ? request.expected_rows : request.m;
        return 1.0 * request.groups * ceil_div(rows, shape.tile_m) * shape.cluster_tile_columns;
    }
    if (groups_rows(request.grouping) && request.alignment % shape.tile_m != 0) {
        return shape.cluster_tiles +
               1.0 * std::min(request.groups, request.m / request.alignment) * shape.cluster_tile_columns;
    }
    return 1.0 * shape.cluster_tiles * d_matrices(request.grouping, request.groups);
}

// The time of one m16n8k16 on one SM, by NVIDIA's peak rates. Only Hopper's is measured.
double mma_us(const Gpu& gpu) {
    if (gpu.major == 9 || gpu.major == 10) {
        return 0.001;
    }
    return gpu.major == 8 && gpu.minor == 0 ? 0.0015 : 0.0025;
}

}  // namespace

bool needs_portable_gemm(const GemmProblem& problem) {
    const Operand& a = problem.a;
    const Operand& b = problem.b;
    if (problem.k == 0 || !is_fp8(a.values.dtype)) {
        return false;
    }
    if (a.k_per_scale != kScaleBlock || b.shuffled_scales) {
        return true;
    }
    if (b.values.dtype != DType::kE2M1) {
        return b.k_per_scale != kScaleBlock || b.rows_per_scale == kMxScaleBlock;
    }
    const Grouping grouping = problem.groups.kind;
    const bool is_tuned = a.values.dtype == DType::kE4M3 && b.rows_per_scale == 1 && problem.gaps.mid == 0 &&
                          (grouping == Grouping::kNone || groups_rows(grouping));
    return !is_tuned;
}

// The constants are from an H100.
Estimate estimate(const PortablePlan& plan, const Gpu& gpu) {
    constexpr double kLaunchUs = 2.5;
    constexpr double kLoadUs = 0.8;
    constexpr double kTileUs = 0.6;
    constexpr double kStoreUsPerSum = 1.2e-4;
    constexpr double kStageUs = 0.12;
    constexpr double kSharedBytesPerUs = 2e5;  // of one SM, like the next
    constexpr double kL2BytesPerUs = 4.5e4;

    const Request& request = plan.request;
    const PortableConfig& config = plan.config;
    const PortableTiling& tiling = config.tiling;
    const double tiles = expected_tiles(plan);
    const double sms = resident_clusters(1, 1, request, gpu);
    const double tile_k = request.k / (groups_k(request.grouping) ? 1.0 * request.groups : 1.0);
    const double blocks = request.terms() * std::ceil(tile_k / config.block_elements());
    const double steps = request.terms() * std::ceil(tile_k / (tiling.slices * config.block_elements()));

    const double warps = tiling.threads() / 32.0;
    const double mmas = tiling.slices * tiling.m * tiling.n / 32.0 * (config.scaled() ? 2.6 : 1);
    const double shared_bytes = config.stage_bytes() + warps * (tiling.warp_m() + tiling.warp_n()) * 128;
    const double step_us = std::hypot(mmas * mma_us(gpu), shared_bytes / kSharedBytesPerUs);
    const double store_us = kStoreUsPerSum * tiling.m * tiling.n;
    const int rows = std::min(tiling.m, request.expected_rows > 0 ? request.expected_rows : request.m);
    const double tile_bytes = blocks * (128.0 * rows + config.b_row_bytes() * tiling.n);
    const double tiles_of_sm = std::ceil(tiles / sms);
    const double lone_step_us = std::max(kStageUs + step_us, kLoadUs / (plan.choice.stages - 1));
    const double weights = 1.0 * b_matrices(request.grouping, request.groups) * request.n * request.k;
    return {.fixed = kLaunchUs,
            .sm = tiles_of_sm * (steps * step_us + store_us / 2),
            .latency = std::ceil(tiles / plan.launch.blocks) * (kLoadUs + steps * lone_step_us + kTileUs + store_us),
            .memory = weights * config.b_row_bytes() / config.block_elements() / gpu.memory_bytes_per_us,
            .l2 = tiles_of_sm * tile_bytes / kL2BytesPerUs};
}

std::optional<PortablePlan> plan_with(const PortableChoice& choice, const Request& request, const Gpu& gpu) {
    const PortableTiling& tiling = choice.tiling;
    PortablePlan plan{.request = along_k(request), .choice = choice, .config = config_for(request, tiling)};
    const int most_stages = stages_that_fit(plan.config, choice.ctas_per_sm, gpu);
    plan.choice.stages = choice.stages > 0 ? choice.stages : most_stages;
    // A plain batch adds in ascending K, so that an einsum rounds as PyTorch's does.
    const bool keeps_order = request.deterministic || (request.grouping == Grouping::kBatch && !plan.config.scaled());
    if (plan.choice.stages < 2 || plan.choice.stages > most_stages || (tiling.slices > 1 && keeps_order) ||
        (request.grouping == Grouping::kSymmetric && !plan.config.can_mirror())) {
        return std::nullopt;
    }
    const std::optional<ScheduleShape> schedule =
        schedule_for({.tile_m = tiling.m, .tile_n = tiling.n}, choice.ctas_per_sm, request, gpu);
    if (!schedule) {
        return std::nullopt;
    }
    plan.schedule = *schedule;
    plan.schedule.groups /= request.terms();  // they share their tiles
    plan.launch = {.blocks = schedule->clusters,
                   .threads = tiling.threads(),
                   .shared_bytes = plan.config.shared_bytes(plan.choice.stages),
                   .dependent = request.pdl};
    plan.pdl_trigger = resident_clusters(1, 1, request, gpu) == gpu.sms;
    add_preparation(plan, gpu);
    plan.estimated_us = estimate(plan, gpu).total();
    return plan;
}

std::vector<PortablePlan> ranked_portable_plans(const Request& request, const Gpu& gpu) {
    std::vector<PortablePlan> plans;
    for (const PortableTiling& tiling : tilings_for(config_for(request, {}))) {
        for (int ctas_per_sm = 1; ctas_per_sm <= tiling.max_ctas_per_sm; ++ctas_per_sm) {
            if (const auto plan =
                    plan_with(PortableChoice{.tiling = tiling, .ctas_per_sm = ctas_per_sm}, request, gpu)) {
                plans.push_back(*plan);
            }
        }
    }
    rank(plans);
    return plans;
}

std::vector<PortableConfig> portable_gemms(bool serving_only) {
    std::vector<PortableConfig> variants;
    for (const DType a : {DType::kE4M3, DType::kE5M2}) {
        for (const DType b : {DType::kE4M3, DType::kE5M2}) {
            variants.push_back({.a = a, .b = b});
            variants.push_back({.a = a, .b = b, .fine_scales = true});
        }
        variants.push_back({.a = a, .b = DType::kE2M1, .fine_scales = true});
    }
    for (const DType type : {DType::kBF16, DType::kFP16, DType::kFP32}) {
        variants.push_back({.a = type, .b = type});
        variants.push_back({.a = type, .b = type, .sums_terms = true});
    }
    std::vector<PortableConfig> configs;
    for (PortableConfig config : variants) {
        if (!serving_only || is_for_serving(config)) {
            for (const PortableTiling& tiling : tilings_for(config)) {
                config.tiling = tiling;
                configs.push_back(config);
            }
        }
    }
    return configs;
}

}  // namespace gemmsmith::plan
