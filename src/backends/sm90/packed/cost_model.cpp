#include "backends/sm90/packed/cost_model.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/sm90/packed/cost_constants.h"
#include "backends/sm90/packed/slot_costs.h"

namespace gemmsmith::sm90::packed {
namespace {

using launch::Request;

// The sizes of groups are in GPU memory. They are taken to have this deviation, as a share of their mean. Of 0.1 to 0.6
// it gives the best picks for a mix of even and skewed routing.
constexpr double kGroupSpread = 0.3;

// Times for a tile, or summed over several.
struct TileTimes {
    double tiles = 0;
    double sm = 0;       // that they keep an SM busy
    double latency = 0;  // that they take if each has an SM to itself
};

double subtile_us(const Config& config, int width, const CostConstants& constants) {
    const bool is_paired = config.tiling.subtiles > 1;
    if (config.a_block == kMxScaleBlock) {
        return constants.step_subtile + (is_paired ? constants.paired_step_row : constants.step_row) * width;
    }
    return std::max(constants.least_subtile, is_paired ? constants.paired_subtile + constants.paired_row * width
                                                       : constants.subtile + constants.row * width);
}

TileTimes times_of_tile(const GemmPlan& plan, int rows, const CostConstants& constants) {
    const Tiling& tiling = plan.choice.tiling;
    const double blocks = ceil_div(plan.schedule.k_blocks, plan.schedule.split_k);
    if (tiling.is_wide()) {
        const int parts = ceil_div(rows, 64);
        const double block_us = plan.config.a_block == kMxScaleBlock
                                    ? constants.wide_step_block + constants.wide_step_part * std::max(parts, 2)
                                    : constants.wide_block + constants.wide_part * std::max(parts, 2);
        const double us = (tiling.paired_ctas() > 1 ? constants.multicast_slowness : 1) * blocks * block_us +
                          constants.wide_stored_part * parts;
        return {1, us, us};
    }
    constexpr double kGatedRowUs = 0.003;  // more than a plain epilogue's, on an H200
    const int width = round_up(rows, tiling.width_step());
    const double store_us = (constants.stored_row + (plan.config.epilogue.is_gated() ? kGatedRowUs : 0)) * width;
    const double block_us = tiling.subtiles * subtile_us(plan.config, width, constants);
    const double own_us = blocks * block_us + tiling.subtiles * store_us;
    const double refill_us = blocks > plan.stages ? (constants.load + block_us) / plan.stages : 0;
    const double latency_us =
        blocks * launch::smooth_max({block_us + tiling.subtiles * constants.subtile_latency, refill_us}) +
        tiling.subtiles * store_us + constants.tile;
    const double least_us = plan.request.grouping == Grouping::kNone ? 0 : constants.group_tile;
    return {1, tiling.warpgroups * own_us, std::max(latency_us, least_us)};
}

// For one column of tiles, whose first has at most `first_rows`.
void add_column(TileTimes& sum, const GemmPlan& plan, int rows, int first_rows, double weight,
                const CostConstants& constants) {
    const auto add = [&](int tile_rows, int count) {
        if (tile_rows > 0 && count > 0) {
            const TileTimes tile = times_of_tile(plan, tile_rows, constants);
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

TileTimes times_of_all_tiles(const GemmPlan& plan, const CostConstants& constants) {
    const Request& request = plan.request;
    const int tile_m = plan.schedule.tile_m;
    const double columns = 1.0 * plan.schedule.cluster_tile_columns * plan.schedule.cluster_size();
    TileTimes sum;
    if (request.grouping == Grouping::kNone) {
        add_column(sum, plan, request.m, tile_m, columns, constants);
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
        const double rows =
            std::clamp<double>(mean + deviation * std::max(std::sqrt(mean), kGroupSpread * mean), 1, request.m);
        const auto start = static_cast<int>(cuts_tiles ? pitch * index++ % tile_m : 0);
        add_column(sum, plan, static_cast<int>(rows), tile_m - start, weight, constants);
    }
    return sum;
}

double memory_bytes(const GemmPlan& plan, const CostConstants& constants) {
    const Request& request = plan.request;
    const double rows = std::min<double>(1.0 * request.groups * request.mean_rows(),
                                         1.0 * request.m * launch::a_matrices(request.grouping, request.groups));
    const double reads_of_a = 1 + constants.reread_slowness * request.n / plan.schedule.tile_n;
    return busy_groups(request) * kWeightBytes * request.n * request.k +
           rows * (reads_of_a * request.k + constants.written_slowness * 2 * request.n);
}

// Full waves, and then a tail wave. Each is limited by its busiest SM, by one CTA's latency or by memory.
class Waves {
public:
    Waves(const GemmPlan& plan, const Gpu& gpu, int sms, const CostConstants& constants)
        : plan_(plan), constants_(constants), sms_(sms) {
        const TileTimes all = times_of_all_tiles(plan, constants);
        const int rows = std::min(plan.request.mean_rows(), plan.schedule.tile_m);
        const TileTimes fullest = times_of_tile(plan, rows, constants);
        // The fewer the waves, the less do partial tiles even out.
        const double share = std::min(1.0, constants.fullest_share / std::max(1.0, all.tiles / plan.launch.ctas));
        const auto typical = [&](double sum, double most) {
            return std::lerp(sum / all.tiles, std::max(most, sum / all.tiles), share);
        };
        tiles_ = all.tiles;
        tile_ = {1, typical(all.sm, fullest.sm), typical(all.latency, fullest.latency)};
        half_tile_ = times_of_tile(plan, std::min(rows, plan.schedule.tile_m / 2), constants);
        tile_memory_us_ = memory_us(memory_bytes(plan, constants), gpu, constants) / all.tiles;
    }

    [[nodiscard]] double total_us() const {
        if (plan_.request.grouping == Grouping::kNone) {
            return us_for(tiles_);
        }
        // Only the GPU knows how many tiles groups have, so this is a mean over some likely counts.
        constexpr int kCounts = 8;
        const double spread = 0.1 + kGroupSpread / std::sqrt(plan_.request.groups);  // many groups even each other out
        double us = 0;
        for (int index = 0; index < kCounts; ++index) {
            us += us_for(tiles_ * std::exp(spread * ((2.0 * index + 1) / kCounts - 1))) / kCounts;
        }
        return us;
    }

private:
    [[nodiscard]] double us_for(double tiles) const {
        const int ctas = plan_.launch.ctas;
        const double full_waves = std::floor(tiles / ctas + kTolerance);
        const double rest = tiles - full_waves * ctas;
        const double us = full_waves * wave_us(tile_, ctas, 1);
        if (rest < kTolerance) {
            return us;
        }
        const bool splits = plan_.schedule.splits_tail && full_waves > 0 && 2 * rest <= ctas;
        return us + (splits ? wave_us(half_tile_, rest, 2) : wave_us(tile_, rest, 1));
    }

    [[nodiscard]] double wave_us(const TileTimes& piece, double tiles, int pieces_of_tile) const {
        const double ctas_on_sm = std::max(1.0, std::ceil(pieces_of_tile * tiles / sms_ - kTolerance));
        const Tiling& tiling = plan_.choice.tiling;
        const double stalls = tiling.is_wide() ? 0 : constants_.stall_slowness / (ctas_on_sm * tiling.warpgroups);
        return launch::smooth_max({(1 + stalls) * ctas_on_sm * piece.sm, piece.latency, tiles * tile_memory_us_});
    }

    static constexpr double kTolerance = 1e-6;  // of a count that is a sum of fractions

    const GemmPlan& plan_;
    const CostConstants& constants_;
    int sms_;
    double tiles_;
    TileTimes tile_;
    TileTimes half_tile_;
    double tile_memory_us_;
};

double fixed_us(const GemmPlan& plan, int ctas_on_sm, const CostConstants& constants) {
    const ScheduleShape& shape = plan.schedule;
    double us = constants.launch + (plan.leaves_room ? 0 : constants.cold_start) +
                constants.second_cta * (ctas_on_sm - 1) + (plan.choice.tiling.is_wide() ? constants.wide_start : 0) +
                (shape.grouping == Grouping::kNone ? 0 : constants.layout_lookup);
    if (shape.split_k > 1) {
        us += constants.split_k + constants.split_rank * shape.split_k +
              constants.split_row * plan.choice.tiling.warpgroups * std::min(shape.m, shape.tile_m);
    }
    return us;
}

}  // namespace

double memory_us(double bytes, const Gpu& gpu, const CostConstants& constants) {
    return bytes / std::min(gpu.memory_bytes_per_us / constants.memory_slowness, 1e6 * constants.most_megabytes);
}

launch::Estimate persistent_estimate(const GemmPlan& plan, const Gpu& gpu, const CostConstants& constants) {
    const Request& request = plan.request;
    const ScheduleShape& shape = plan.schedule;
    // A cluster lies within one GPC, so large ones leave some SMs unused.
    const int capacity = launch::resident_clusters(shape.cluster_size(), 1, request, gpu);
    const int sms = std::min(capacity * shape.cluster_size(), plan.launch.ctas);
    const bool is_crowded = shape.split_k > 2 && plan.leaves_room && 2 * shape.clusters > capacity;
    return {.fixed = fixed_us(plan, ceil_div(shape.clusters, capacity), constants),
            .sm = (1 + (is_crowded ? constants.crowded_slowness : 0)) * Waves(plan, gpu, sms, constants).total_us()};
}

launch::Estimate estimate(const GemmPlan& plan, const Gpu& gpu) {
    return plan.config.has_slots() ? slot_estimate(plan, gpu) : persistent_estimate(plan, gpu, kFittedConstants);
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
    return fused.front().estimated_us <= ranked_plans(plain, gpu).front().estimated_us + kLaunchUs +
                                             memory_us(2.5 * rows * request.n, gpu, kFittedConstants);
}

}  // namespace gemmsmith::sm90::packed
