// Estimates a plan's time from what it asks of the SMs and of memory. The constants are fitted to an H200's times for
// dense GEMMs of 1 to 4096 rows, and for groups of 1 to 1024.
#include <algorithm>
#include <array>
#include <cmath>

#include "backends/sm90/packed/plan.h"

namespace gemmsmith::sm90::packed {
namespace {

using launch::Request;

constexpr double kWeightBytes = 17.0 / 32;
constexpr double kLeastSubtileUs = 0.123;  // of an SM, to expand 64 x 128 weights for however few rows
constexpr double kBlockLatencyUs = 0.04;   // more for each block of K, unless another warpgroup covers it

double memory_us(double bytes, const Gpu& gpu) {
    constexpr double kMostBytesPerUs = 3.7e6;  // 77% of an H200's peak
    return bytes / std::min(0.9 * gpu.memory_bytes_per_us, kMostBytesPerUs);
}

// Times for a tile, or summed over several.
struct TileTimes {
    double tiles = 0;
    double sm = 0;       // that they keep an SM busy
    double latency = 0;  // that they take if each has an SM to itself
};

// wgmma and the other instructions overlap very little, so their times add up.
TileTimes times_of_tile(const GemmPlan& plan, int rows) {
    const Tiling& tiling = plan.choice.tiling;
    const bool by_step = plan.config.a_block == kMxScaleBlock;
    const double blocks = ceil_div(plan.schedule.k_blocks, plan.schedule.split_k);
    if (tiling.is_wide()) {
        const int parts = ceil_div(rows, 64);
        const double block_us = by_step ? 0.19 + 0.345 * std::max(parts, 2) : 0.45 + 0.105 * std::max(parts, 2);
        const double us = (tiling.paired_ctas() > 1 ? 0.985 : 1) * blocks * block_us + 0.4 * parts;
        return {1, us, us};
    }
    const int width = round_up(rows, tiling.width_step());
    const bool shares_scales = tiling.subtiles > 1;
    const double by_block_us = shares_scales ? 0.085 + 0.00122 * width : 0.105 + 0.0011 * width;
    const double by_step_us = 0.131 + (shares_scales ? 0.00168 : 0.0023) * width;
    const double subtile_us = by_step ? by_step_us : std::max(kLeastSubtileUs, by_block_us);
    const double store_us = (plan.config.epilogue.is_gated() ? 0.007 : 0.004) * width;
    const double own_us = tiling.subtiles * (blocks * subtile_us + store_us);
    constexpr double kTileLatencyUs = 0.38;
    const double latency_us = own_us + tiling.subtiles * blocks * kBlockLatencyUs + kTileLatencyUs;
    const double least_us = plan.request.grouping == Grouping::kNone ? 0 : 1.7;  // that a CTA takes for a group's tile
    return {1, tiling.warpgroups * own_us, std::max(latency_us, least_us)};
}

// For one column of tiles, whose first has at most `first_rows`.
void add_column(TileTimes& sum, const GemmPlan& plan, int rows, int first_rows, double weight) {
    const auto add = [&](int tile_rows, int count) {
        if (tile_rows > 0 && count > 0) {
            const TileTimes tile = times_of_tile(plan, tile_rows);
            sum = {sum.tiles + weight * count, sum.sm + weight * count * tile.sm,
                   sum.latency + weight * count * tile.latency};
        }
    };
    const int rest = std::max(0, rows - first_rows);
    add(rows - rest, 1);
    add(plan.schedule.tile_m, rest / plan.schedule.tile_m);
    add(rest % plan.schedule.tile_m, 1);
}

double busy_groups(const Request& request) {
    const bool shares_rows = request.grouping == Grouping::kRowEnds || request.grouping == Grouping::kRowIndices;
    return request.groups * (shares_rows ? 1 - std::exp(-1.0 * request.m / request.groups) : 1);
}

// The sizes of groups are in GPU memory. They are taken to be spread around their mean, as a router's are.
TileTimes times_of_all_tiles(const GemmPlan& plan) {
    const Request& request = plan.request;
    const int tile_m = plan.schedule.tile_m;
    const double columns = 1.0 * plan.schedule.cluster_tile_columns * plan.schedule.cluster_size();
    TileTimes sum;
    if (request.grouping == Grouping::kNone) {
        add_column(sum, plan, request.m, tile_m, columns);
        return sum;
    }
    constexpr std::array kDeviations = {-1.4, -0.7, -0.2, 0.2, 0.7, 1.4};
    const bool is_padded = request.expected_rows == 0 && request.grouping != Grouping::kMasked;
    const double mean =
        std::max(request.mean_rows() / 2.0, request.mean_rows() - (is_padded ? (request.alignment - 1) / 2.0 : 0));
    const double weight = columns * busy_groups(request) / kDeviations.size();
    // With a group number in each row, tiles start at multiples of their height and not where a group does.
    const bool cuts_tiles = request.grouping == Grouping::kRowIndices;
    const i64 pitch = round_up(static_cast<i64>(mean), request.alignment);
    for (int index = 0; const double deviation : kDeviations) {
        const double rows = std::clamp<double>(mean + deviation * std::max(std::sqrt(mean), 0.1 * mean), 1, request.m);
        const auto start = static_cast<int>(cuts_tiles ? pitch * index++ % tile_m : 0);
        add_column(sum, plan, static_cast<int>(rows), tile_m - start, weight);
    }
    return sum;
}

// How many tiles the busiest of `workers` gets.
double most_tiles(const GemmPlan& plan, double tiles, int workers) {
    const double share = tiles / workers;
    if (plan.request.grouping != Grouping::kNone && share > 1) {
        return share + 0.5;
    }
    const double last = share - std::floor(share);
    return plan.schedule.splits_tail && last > 0 && last <= 0.5 ? std::floor(share) + 0.65 : std::ceil(share - 1e-6);
}

launch::Estimate persistent_estimate(const GemmPlan& plan, const Gpu& gpu) {
    constexpr double kStartUs = 2;
    constexpr double kNoRoomUs = 1;  // when the next kernel cannot start beside this one
    const Request& request = plan.request;
    const TileTimes all = times_of_all_tiles(plan);
    const double rows = std::min<double>(1.0 * request.groups * request.mean_rows(),
                                         1.0 * request.m * launch::a_matrices(request.grouping, request.groups));
    // Each column of tiles reads a again. That comes from L2, and slows the weights by a tenth of as many bytes.
    const double reads_of_a = 1 + 0.1 * request.n / plan.schedule.tile_n;
    const double bytes =
        busy_groups(request) * kWeightBytes * request.n * request.k + rows * (reads_of_a * request.k + 2.0 * request.n);
    const int sms = std::min(request.usable_sms(gpu.sms), plan.launch.ctas);
    const double reduction_us = 0.0078 * plan.choice.tiling.warpgroups * std::min(request.m, plan.schedule.tile_m);
    return {.fixed = kStartUs + (plan.leaves_room ? 0 : kNoRoomUs) +
                     (plan.schedule.split_k > 1 ? reduction_us + 0.1 * plan.schedule.split_k : 0),
            .sm = most_tiles(plan, all.tiles, sms) * all.sm / all.tiles,
            .latency = most_tiles(plan, all.tiles, plan.launch.ctas) * all.latency / all.tiles,
            .memory = memory_us(bytes, gpu)};
}

// Those that name a local expert, if all experts are equally popular.
double local_slots(const Request& request) {
    const double slots = request.grouping == Grouping::kSlots ? request.m : 1.0 * request.m * request.top_k;
    return std::max(1.0, slots * std::min(1.0, 1.0 * request.groups / request.expert_numbers));
}

launch::Estimate slot_estimate(const GemmPlan& plan, const Gpu& gpu) {
    constexpr double kStartUs = 2.5;
    constexpr double kPrologueUs = 1;
    constexpr double kCtaUs = 0.003;  // to launch one, and a little more in a cluster
    const Request& request = plan.request;
    const double slot_tiles = local_slots(request) * ceil_div(request.n, plan.schedule.tile_n);
    const double busy_ctas = std::min<double>(plan.launch.ctas, slot_tiles);
    const double blocks = std::ceil(slot_tiles / busy_ctas - 1e-6) * plan.schedule.k_blocks;
    const double ctas_of_sm = std::ceil(busy_ctas / gpu.sms);
    const double resident = std::min<double>(ctas_of_sm, plan.choice.ctas_per_sm);
    // Room for more CTAs than an SM needs makes each shallower, and lets them crowd onto few SMs.
    const double crowding_us = 0.3 * (plan.choice.ctas_per_sm - resident);
    return {.fixed = kStartUs + crowding_us + kCtaUs * plan.launch.ctas * (plan.schedule.split_k > 1 ? 1.6 : 1),
            .sm = ctas_of_sm * blocks * kLeastSubtileUs * (1 + 0.5 / resident),
            .latency = std::ceil(ctas_of_sm / resident) * (kPrologueUs + blocks * (kLeastSubtileUs + kBlockLatencyUs)),
            .memory = memory_us(local_slots(request) * kWeightBytes * request.n * request.k, gpu)};
}

// Slots expand an expert again for each of its tokens, where sorting costs four more kernels.
bool slots_beat_sorting(const GemmPlan& first, const Gpu& gpu) {
    constexpr double kSortingUs = 13;
    constexpr double kLayoutUs = 0.015;  // more for each expert, since the grouped GEMMs search the layout
    constexpr double kBothGemms = 1.25;  // the second is half as large, and both find those weights in L2
    constexpr double kCtaUs = 0.001;
    const Request& request = first.request;
    const double chance = std::min(1.0, 1.0 * request.top_k / request.expert_numbers);  // that a token takes an expert
    const double experts = request.groups * (1 - std::pow(1 - chance, 1.0 * request.m / request.top_k));
    const double slot_us = kBothGemms * kLeastSubtileUs * request.n / 64 * request.k_blocks() / gpu.sms;
    return (local_slots(request) - experts) * slot_us + kCtaUs * first.launch.ctas <
           kSortingUs + kLayoutUs * request.groups;
}

}  // namespace

launch::Estimate estimate(const GemmPlan& plan, const Gpu& gpu) {
    return plan.config.has_slots() ? slot_estimate(plan, gpu) : persistent_estimate(plan, gpu);
}

bool gains_by_fusing(const Request& request, const Gpu& gpu) {
    const std::vector<GemmPlan> fused = ranked_plans(request, gpu);
    if (fused.empty()) {
        return false;
    }
    if (has_slots(request.grouping)) {
        return request.grouping == Grouping::kSummedSlots || slots_beat_sorting(fused.front(), gpu);
    }
    // The activation kernel reads gate and up, and writes half as many FP8 values.
    constexpr double kLaunchUs = 2.5;
    Request plain = request;
    plain.epilogue.gate = Gate::kNone;
    const double rows = std::min<double>(request.m, 1.0 * request.groups * request.mean_rows());
    return fused.front().estimated_us <=
           ranked_plans(plain, gpu).front().estimated_us + kLaunchUs + memory_us(2.5 * rows * request.n, gpu);
}

}  // namespace gemmsmith::sm90::packed
