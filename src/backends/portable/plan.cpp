#include "backends/portable/plan.h"

#include <algorithm>
#include <cmath>

namespace gemmsmith::portable {
namespace {

using launch::Access;
using launch::Request;

// Each has room for two stages in 99 KB. FP8 in larger tiles gains nothing from a fourth stage (H200, FP8 64 x 7168 x
// 2048 in sliced tiles of 64 x 64: 10.2 us with three, and 11.3 with six).
constexpr PortableTiling kNarrow{.m = 16, .n = 16, .slices = 8, .max_ctas_per_sm = 2, .max_stages = 4};
constexpr PortableTiling kFewRows{.m = 16, .n = 32, .warps_n = 2, .slices = 4, .max_ctas_per_sm = 2, .max_stages = 4};
constexpr PortableTiling kFewRowsWide{
    .m = 16, .n = 64, .warps_n = 4, .slices = 2, .max_ctas_per_sm = 2, .max_stages = 5};
constexpr PortableTiling kSomeRows{.m = 32, .n = 64, .warps_n = 4, .max_ctas_per_sm = 3, .max_stages = 6};
constexpr PortableTiling kTinySliced{.m = 32, .n = 32, .warps_n = 2, .slices = 4, .max_ctas_per_sm = 2};
constexpr PortableTiling kThinSliced{.m = 64, .n = 32, .warps_m = 2, .slices = 4};
constexpr PortableTiling kSmall{.m = 64, .n = 64, .warps_m = 2, .warps_n = 2, .max_ctas_per_sm = 3, .max_stages = 4};
constexpr PortableTiling kSmallSliced{.m = 64, .n = 64, .warps_m = 2, .warps_n = 2, .slices = 2};
constexpr PortableTiling kSmallSlicedForBlocks{.m = 64, .n = 64, .warps_m = 2, .slices = 2, .max_ctas_per_sm = 2};
constexpr PortableTiling kTall{.m = 128, .n = 64, .warps_m = 4, .max_ctas_per_sm = 2};
constexpr PortableTiling kTallSliced{.m = 128, .n = 64, .warps_m = 4, .slices = 2};
constexpr PortableTiling kWide{.m = 64, .n = 128, .warps_m = 2, .warps_n = 2, .max_ctas_per_sm = 2};
constexpr PortableTiling kScaledLarge{.m = 128, .n = 128, .warps_m = 4, .warps_n = 2};
constexpr PortableTiling kPlainLarge{
    .m = 128, .n = 128, .warps_m = 2, .warps_n = 2, .max_ctas_per_sm = 2, .max_stages = 6};
constexpr PortableTiling kPlainLargest{.m = 128, .n = 256, .warps_m = 2, .warps_n = 4, .max_stages = 4};

bool is_for_serving(const PortableConfig& variant) {
    if (variant.has_fp4()) {
        return variant.a.element == DType::kE4M3;
    }
    return (variant.a.element == DType::kE4M3 || variant.a.element == DType::kBF16) &&
           variant.b.element == variant.a.element && !variant.a.has_mx_blocks() && !variant.sums_terms;
}

std::vector<PortableTiling> tilings_for(const PortableConfig& variant) {
    if (variant.sums_terms) {
        return {kFewRows, kSmall};
    }
    const PortableTiling large = variant.scaled() ? kScaledLarge : kPlainLarge;
    if (!is_for_serving(variant)) {
        return {kFewRows, kSmall, large};
    }
    const bool has_blocks = variant.b.block_rows > 1;
    const PortableTiling sliced = has_blocks ? kSmallSlicedForBlocks : kSmallSliced;
    std::vector tilings = {kNarrow, kFewRows, kFewRowsWide, kSomeRows, kTinySliced, kThinSliced, kSmall, sliced, large};
    if (!variant.scaled()) {
        tilings.insert(tilings.end(), {kTallSliced, kPlainLargest});
    } else if (has_blocks) {
        tilings.insert(tilings.end(), {kTallSliced, kTall, kWide});
    }
    return tilings;
}

PortableConfig config_for(const Request& request, const PortableTiling& tiling) {
    return PortableConfig{.tiling = tiling,
                          .a = request.a,
                          .b = request.b,
                          .epilogue = request.epilogue,
                          .sums_terms = request.grouping == Grouping::kSummed}
        .canonical();
}

// The kernel reads only K-major operands.
Request k_major(Request request) {
    for (Access* access : {&request.a_access, &request.b_access}) {
        *access = *access == Access::kTransposed ? Access::kRepackTransposed : *access;
    }
    return request;
}

// How many pieces of this length a tile's K has, on average where groups run along it.
double pieces_of_k(const Request& request, int elements) {
    const double tile_k = request.k / (groups_k(request.grouping) ? 1.0 * request.groups : 1.0);
    return request.terms() * std::ceil(tile_k / elements);
}

// A short K is faster with a short ring (H200, FP8 1 x 32768 x 512: 9.4 us with two stages, and 10.7 with five).
int stages_worth_having(const PortableConfig& config, const Request& request) {
    const double stages = pieces_of_k(request, config.tiling.slices * config.block_elements());
    return static_cast<int>(std::clamp<double>(stages / 2 + 1, 2, config.tiling.max_stages));
}

int shared_bytes_for_each(int ctas_per_sm, const Gpu& gpu) {
    constexpr int kReservedBytes = 1024;  // by the driver, for each resident CTA
    return (gpu.shared_bytes_per_cta + kReservedBytes) / ctas_per_sm - kReservedBytes;
}

int stages_that_fit(const PortableConfig& config, int room) {
    int stages = config.tiling.max_stages;
    while (stages > 0 && config.shared_bytes(stages) > room) {
        --stages;
    }
    return stages;
}

// Only the first is worth more shared memory than the ring has.
int early_stages_that_fit(const PortableConfig& config, int stages, int room) {
    const int most_bytes = std::min(room, config.shared_bytes(stages, 1));
    int early_stages = stages - 1;
    while (early_stages > 0 && config.shared_bytes(stages, early_stages) > most_bytes) {
        --early_stages;
    }
    return early_stages;
}

// The tiles that hold results, which for groups of rows only the GPU knows.
double expected_tiles(const GemmPlan& plan) {
    const Request& request = plan.request;
    const ScheduleShape& shape = plan.schedule;
    if (request.grouping == Grouping::kMasked) {
        return 1.0 * request.groups * ceil_div(request.mean_rows(), shape.tile_m) * shape.cluster_tile_columns;
    }
    if (groups_rows(request.grouping) && request.alignment % shape.tile_m != 0) {
        return shape.cluster_tiles +
               1.0 * std::min(request.groups, request.m / request.alignment) * shape.cluster_tile_columns;
    }
    return 1.0 * shape.cluster_tiles * launch::d_matrices(request.grouping, request.groups);
}

// What differs between generations, for one SM. Only Hopper's are measured: the rest follow from NVIDIA's peak rates
// and from counts of instructions.
struct Rates {
    double mma_us;       // of an m16n8k16
    double widening_us;  // of two FP8 values in each lane of a warp, or 0 where the tensor cores take FP8
    double l2_bytes_per_us;
};

Rates rates_of(const Gpu& gpu) {
    if (gpu.major == 9 || gpu.major == 10 || gpu.major == 11) {
        return {.mma_us = 6.55e-4, .widening_us = 1.28e-4, .l2_bytes_per_us = 8.8e4};
    }
    const bool has_fp8 = gpu.major > 8 || gpu.minor == 9;
    return {.mma_us = gpu.major == 8 && gpu.minor == 0 ? 1.3e-3 : 2e-3,
            .widening_us = has_fp8 ? 0 : 5e-4,
            .l2_bytes_per_us = 4.5e4};
}

// The time that a stage takes of an SM. Its parts add up, since on Hopper mma.sync hides little: an m16n8k16 takes 6.1
// cycles alone, 7.4 with one conversion from FP8, and 7.1 with one FMA.
double stage_us(const PortableConfig& config, const Rates& rates) {
    constexpr double kWarpUs = 9.6e-3;
    constexpr double kCopyUsPerByte = 3.9e-6;
    constexpr double kPromotionUs = 4.5e-5;  // of one sum in each lane of a warp
    constexpr double kRowScaleUs = 1.4e-3;   // of the scales of eight rows of b, in a warp

    const PortableTiling& tiling = config.tiling;
    const double warps = tiling.threads() / 32.0;
    const double sums = tiling.warp_m() * tiling.warp_n() / 32.0;
    const double copy_us = kCopyUsPerByte * config.stage_bytes();
    if (!config.scaled()) {
        return copy_us + warps * (kWarpUs + sums * rates.mma_us);
    }
    const bool has_row_scales = config.b.block_rows == 1;
    const double mma_us = sums * rates.mma_us * (rates.widening_us > 0 ? 2 : 1);
    const double widening_us = 2 * (tiling.warp_m() + tiling.warp_n() * (config.has_fp4() ? 2 : 1)) * rates.widening_us;
    const double row_scales_us = tiling.warp_n() / 8.0 * kRowScaleUs * (config.has_fp4() ? 3 : 1);
    const double span_us = has_row_scales ? 2 * sums * kPromotionUs + row_scales_us : sums * kPromotionUs;
    return copy_us + warps * (kWarpUs + mma_us + widening_us + config.spans() * span_us);
}

}  // namespace

// The constants are fitted to the times of the candidates of 370 GEMMs on an H200, with M from 1 to 4096.
launch::Estimate estimate(const GemmPlan& plan, const Gpu& gpu) {
    constexpr double kLaunchUs = 2.3;
    constexpr double kLoadUs = 0.5;
    constexpr double kBarrierUs = 0.07;  // another CTA on the SM hides this one and the next
    constexpr double kTileLatencyUs = 1;
    constexpr double kTileUs = 0.85;
    constexpr double kStoreUsPerSum = 3.6e-5;
    constexpr double kShareOfPeakBandwidth = 0.69;
    // With one CTA on an SM, `latency` and `sm` count the same work, and their smooth maximum would overstate it.
    constexpr double kLatencyWeight = 0.82;

    const Request& request = plan.request;
    const PortableConfig& config = plan.config;
    const PortableTiling& tiling = config.tiling;
    const Rates rates = rates_of(gpu);
    const double blocks = pieces_of_k(request, config.block_elements());
    const double stages = pieces_of_k(request, tiling.slices * config.block_elements());

    // The CTAs that have a tile more than the others may share an SM.
    const double tiles = expected_tiles(plan);
    const double waves = std::ceil(tiles / plan.launch.ctas);
    const double sms = launch::resident_clusters(1, 1, request, gpu);
    const double tiles_of_sm = waves * std::ceil(std::min<double>(tiles, plan.launch.ctas) / sms);

    const double busy_us = stage_us(config, rates);
    const double lone_us = std::max(kBarrierUs + busy_us, kLoadUs / (plan.choice.stages - 1));
    const double epilogue_us = kTileUs + kStoreUsPerSum * tiling.slices * tiling.m * tiling.n;
    const int rows = std::min(tiling.m, request.expected_rows > 0 ? request.expected_rows : request.m);
    const double tile_bytes = blocks * (128.0 * rows + config.b_row_bytes() * tiling.n);
    const double weights = 1.0 * launch::b_matrices(request.grouping, request.groups) * request.n * request.k;
    const double weight_bytes = weights * config.b_row_bytes() / config.block_elements();
    return {.fixed = kLaunchUs,
            .sm = tiles_of_sm * (stages * busy_us + epilogue_us),
            .latency = kLatencyWeight * waves * (stages * lone_us + kTileLatencyUs + epilogue_us),
            .memory = weight_bytes / (kShareOfPeakBandwidth * gpu.memory_bytes_per_us),
            .l2 = tiles_of_sm * tile_bytes / rates.l2_bytes_per_us};
}

std::optional<GemmPlan> plan_with(const Choice& choice, const Request& request, const Gpu& gpu) {
    const PortableTiling& tiling = choice.tiling;
    GemmPlan plan{.request = k_major(request), .choice = choice, .config = config_for(request, tiling)};
    const int room = shared_bytes_for_each(choice.ctas_per_sm, gpu);
    const int most_stages = stages_that_fit(plan.config, room);
    plan.choice.stages =
        choice.stages > 0 ? choice.stages : std::min(most_stages, stages_worth_having(plan.config, request));
    // A plain batch adds in ascending K, so that an einsum rounds as PyTorch's does.
    const bool keeps_order = request.deterministic || (request.grouping == Grouping::kBatch && !plan.config.scaled());
    if (plan.choice.stages < 2 || plan.choice.stages > most_stages || (tiling.slices > 1 && keeps_order) ||
        (request.grouping == Grouping::kSymmetric && !plan.config.can_mirror())) {
        return std::nullopt;
    }
    const std::optional<ScheduleShape> schedule =
        launch::schedule_for({.tile_m = tiling.m, .tile_n = tiling.n}, choice.ctas_per_sm, request, gpu);
    if (!schedule) {
        return std::nullopt;
    }
    plan.schedule = *schedule;
    plan.schedule.groups /= request.terms();  // summed GEMMs share their tiles
    plan.early_stages = early_stages_that_fit(plan.config, plan.choice.stages, room);
    plan.launch = {.ctas = schedule->clusters,
                   .threads = tiling.threads(),
                   .shared_bytes = plan.config.shared_bytes(plan.choice.stages, plan.early_stages),
                   .dependent = request.pdl};
    plan.pdl_trigger = request.pdl_trigger(gpu.sms);
    plan.preparation = generic::preparation_for(plan.request, gpu);
    plan.estimated_us = estimate(plan, gpu).total();
    return plan;
}

std::vector<GemmPlan> ranked_plans(const Request& request, const Gpu& gpu) {
    std::vector<GemmPlan> plans;
    for (const PortableTiling& tiling : tilings_for(config_for(request, {}))) {
        for (int ctas_per_sm = 1; ctas_per_sm <= tiling.max_ctas_per_sm; ++ctas_per_sm) {
            if (const auto plan = plan_with({.tiling = tiling, .ctas_per_sm = ctas_per_sm}, request, gpu)) {
                plans.push_back(*plan);
            }
        }
    }
    launch::rank(plans);
    return plans;
}

std::vector<PortableConfig> gemm_kernels(bool serving_only) {
    std::vector<PortableConfig> variants;
    for (const DType a : {DType::kE4M3, DType::kE5M2}) {
        for (const DType b : {DType::kE4M3, DType::kE5M2}) {
            variants.push_back({.a = kFp8Rows.with_element(a), .b = kFp8Rows.with_element(b)});
            variants.push_back({.a = kFp8Rows.with_element(a), .b = kFp8Blocks.with_element(b)});
            variants.push_back({.a = kFp8Rows.with_element(a), .b = kMxFp4.with_element(b)});
        }
        variants.push_back({.a = kFp8Rows.with_element(a), .b = kMxFp4});
    }
    for (const DType type : {DType::kBF16, DType::kFP16, DType::kFP32}) {
        variants.push_back({.a = {type}, .b = {type}});
        variants.push_back({.a = {type}, .b = {type}, .sums_terms = true});
    }
    for (PortableConfig variant : std::vector(variants)) {
        for (const Activation activation : kActivations) {
            variant.epilogue.activation = activation;
            if (!serving_only && !variant.sums_terms) {
                variants.push_back(variant);
            }
        }
    }
    std::vector<PortableConfig> configs;
    for (const PortableConfig& variant : variants) {
        PortableConfig config = variant.canonical();
        if (!serving_only || is_for_serving(config)) {
            for (const PortableTiling& tiling : tilings_for(config)) {
                config.tiling = tiling;
                configs.push_back(config);
            }
        }
    }
    return configs;
}

}  // namespace gemmsmith::portable
