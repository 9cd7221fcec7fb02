#include "backends/sm90/cost_model.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "backends/sm90/correction.h"
#include "backends/sm90/cost_constants.h"

namespace gemmsmith::plan {
namespace {

// Limits that are nearly equal get in each other's way.
double smooth_max(std::initializer_list<double> values) {
    double sum = 0;
    for (const double value : values) {
        const double square = value * value;
        sum += square * square * square;
    }
    return std::cbrt(std::sqrt(sum));
}

// What one block of K of one tile takes.
struct Step {
    double tensor_cycles;
    double shared_cycles;  // shared memory moves 128 bytes a cycle, for wgmma, the copy engine and the scales alike
    double scaling_instructions;  // of one warp, for one piece
};

Step step_of(const GemmConfig& config, const Workload& work, const CostConstants& constants) {
    const Tiling& tiling = config.tiling;
    const double subtiles = work.busy_warpgroups * tiling.subtiles();
    Step step{.tensor_cycles = subtiles * 2 * tiling.width,
              .shared_cycles = subtiles * (kMmaRows + tiling.width) + work.loaded_rows + tiling.n(),
              .scaling_instructions = 0};
    if (config.fp4() && tiling.swap_ab()) {
        step.shared_cycles += constants.row_scale_read * work.busy_warpgroups * tiling.right_rows() - tiling.n() / 2.0;
        step.scaling_instructions = constants.fp4_instructions +
                                    (config.folds_in_registers() ? constants.folding_instructions +
                                                                       constants.folding_row_instructions * tiling.width
                                                                 : constants.fp4_row_instructions * tiling.width);
    } else if (config.b_row_scales || (config.scaled() && tiling.swap_ab())) {
        step.shared_cycles += constants.row_scale_read * work.busy_warpgroups * tiling.right_rows();
        step.scaling_instructions = tiling.width * (config.b_row_scales ? 1 : 0.75);
    } else if (config.scaled()) {
        step.scaling_instructions = tiling.width / 2.0 + 2.0 * config.segments() / tiling.right_parts;
    }
    step.shared_cycles += constants.dequant_cycles * tiling.dequant_warpgroups * tiling.n();
    return step;
}

double fixed_time(const Plan& plan, const Workload& work, const Gpu& gpu, const CostConstants& constants) {
    const ScheduleShape& shape = plan.schedule;
    const bool leaves_room =
        2 * shape.clusters <= gpu.cluster_capacity.at(shape.cluster_size()) * plan.config.tiling.max_ctas_per_sm;
    double time = constants.launch + (leaves_room ? 0 : constants.cold_start) +
                  (shape.multicast == Multicast::kNone ? 0 : constants.pair) +
                  constants.first_kilobyte * (work.loaded_rows + work.b_share * shape.tile_n) * kBlockBytes / 1024 +
                  constants.dequant_start * plan.config.tiling.dequant_warpgroups;
    time += plan.config.has_known_tiles() ? 0 : constants.layout_lookup;
    time -= plan.prefetch_blocks > 0 ? constants.prefetch_gain : 0;
    time += work.ctas_on_sm > 1 ? constants.second_cta : 0;
    if (shape.split_k > 1) {
        time += constants.split_k + constants.split_rank * shape.split_k +
                constants.split_kilobyte * work.ctas_on_sm * reduction_buffer_bytes(plan.config, shape.split_k) / 1024;
    }
    return time;
}

// Weighted by how slowly each kind moves.
double memory_bytes(const Plan& plan, const Workload& work, const CostConstants& constants) {
    const double lines = plan.schedule.cluster_tile_n() * bytes_of(plan.config.d) / 128.0;
    const double written = constants.written_slowness + constants.narrow_write_slowness / lines +
                           (plan.config.d == DType::kFP32 ? constants.float_slowness : 0);
    const double missed = constants.missed_slowness + constants.multicast_miss_slowness * work.multicast_a;
    return constants.memory_slowness * work.read_bytes + written * work.written_bytes + missed * work.missed_bytes;
}

double memory_time(const Plan& plan, const Workload& work, const Gpu& gpu, const CostConstants& constants) {
    const double idle = std::max(0.0, 1 - std::min<double>(work.tiles, plan.launch.blocks) / gpu.sms);
    const double tail = work.tiles_per_cta > 1 ? 1 - work.tiles / (work.tiles_per_cta * plan.launch.blocks) : 0;
    const double refills = work.tiles * work.k_blocks / plan.launch.blocks / plan.layout.buffering.stages;
    const double burst =
        plan.config.d == DType::kFP32 ? work.ctas_on_sm * work.stored_rows * plan.schedule.tile_n * 4 / 1024 : 0;
    return (1 + constants.idle_sm_slowness * idle + constants.tail_slowness * tail) *
               memory_bytes(plan, work, constants) / gpu.memory_bytes_per_us +
           constants.refetched_slowness * work.refetched_bytes / gpu.memory_bytes_per_us +
           constants.round_trip * refills + constants.float_burst * work.tiles_per_cta * burst * burst;
}

double handicap(const Plan& plan, const CostConstants& constants) {
    const Request& request = plan.request;
    const bool rereads_weights = request.m > plan.schedule.tile_m && request.m < request.n / 4;
    return request.grouping == Grouping::kNone && rereads_weights && plan.choice.multicast == Multicast::kA
               ? constants.multicast_stream_slowness
               : 0;
}

Estimate scaled(const Estimate& parts, double factor) {
    return {.fixed = factor * parts.fixed,
            .sm = factor * parts.sm,
            .latency = factor * parts.latency,
            .memory = factor * parts.memory,
            .l2 = factor * parts.l2,
            .power = factor * parts.power};
}

}  // namespace

const std::array<NamedConstant, sizeof(CostConstants) / sizeof(double)> kConstantNames = {{
    {"launch", &CostConstants::launch},
    {"cold_start", &CostConstants::cold_start},
    {"second_cta", &CostConstants::second_cta},
    {"pair", &CostConstants::pair},
    {"split", &CostConstants::split_k},
    {"split_rank", &CostConstants::split_rank},
    {"split_kilobyte", &CostConstants::split_kilobyte},
    {"first_kilobyte", &CostConstants::first_kilobyte},
    {"prefetch_gain", &CostConstants::prefetch_gain},
    {"layout_lookup", &CostConstants::layout_lookup},
    {"tensor_cycle", &CostConstants::tensor_cycle},
    {"scaled_tensor_cycle", &CostConstants::scaled_tensor_cycle},
    {"shared_cycle", &CostConstants::shared_cycle},
    {"row_scale_read", &CostConstants::row_scale_read},
    {"scaling_instruction", &CostConstants::scaling_instruction},
    {"scaling_overlap", &CostConstants::scaling_overlap},
    {"rotated_slowness", &CostConstants::rotated_slowness},
    {"deferring_slowness", &CostConstants::deferring_slowness},
    {"stage", &CostConstants::stage},
    {"crowded_slowness", &CostConstants::crowded_slowness},
    {"step", &CostConstants::step},
    {"piece", &CostConstants::subtile},
    {"subtile_instruction", &CostConstants::subtile_instruction},
    {"load", &CostConstants::load},
    {"multicast_load", &CostConstants::multicast_load},
    {"tile", &CostConstants::tile},
    {"rotated_tile", &CostConstants::rotated_tile},
    {"store_kilobyte", &CostConstants::store_kilobyte},
    {"deferred_store_kilobyte", &CostConstants::deferred_store_kilobyte},
    {"swap_ab_store_kilobyte", &CostConstants::swap_ab_store_kilobyte},
    {"float_store_kilobyte", &CostConstants::float_store_kilobyte},
    {"memory_slowness", &CostConstants::memory_slowness},
    {"written_slowness", &CostConstants::written_slowness},
    {"narrow_write_slowness", &CostConstants::narrow_write_slowness},
    {"idle_sm_slowness", &CostConstants::idle_sm_slowness},
    {"tail_slowness", &CostConstants::tail_slowness},
    {"float_slowness", &CostConstants::float_slowness},
    {"float_burst", &CostConstants::float_burst},
    {"round_trip", &CostConstants::round_trip},
    {"l2_megabyte", &CostConstants::l2_megabyte},
    {"refetched_slowness", &CostConstants::refetched_slowness},
    {"missed_slowness", &CostConstants::missed_slowness},
    {"multicast_miss_slowness", &CostConstants::multicast_miss_slowness},
    {"power_tensor_cycle", &CostConstants::power_tensor_cycle},
    {"power_scaled_tensor_cycle", &CostConstants::power_scaled_tensor_cycle},
    {"power_shared_cycle", &CostConstants::power_shared_cycle},
    {"power_scaling_instruction", &CostConstants::power_scaling_instruction},
    {"power_l2_megabyte", &CostConstants::power_l2_megabyte},
    {"power_memory_megabyte", &CostConstants::power_memory_megabyte},
    {"fp4_instructions", &CostConstants::fp4_instructions},
    {"fp4_row_instructions", &CostConstants::fp4_row_instructions},
    {"folding_instructions", &CostConstants::folding_instructions},
    {"folding_row_instructions", &CostConstants::folding_row_instructions},
    {"fp4_subtile", &CostConstants::fp4_subtile},
    {"fp4_subtile_row", &CostConstants::fp4_subtile_row},
    {"folding_subtile", &CostConstants::folding_subtile},
    {"dequant_cycles", &CostConstants::dequant_cycles},
    {"dequant_step", &CostConstants::dequant_step},
    {"dequant_start", &CostConstants::dequant_start},
    {"multicast_stream_slowness", &CostConstants::multicast_stream_slowness},
}};

const CostConstants& fitted_constants() {
    return kFittedConstants;
}

double Estimate::total() const {
    return fixed + smooth_max({sm, latency, memory, l2, power});
}

std::string_view Estimate::limit() const {
    using Limit = std::pair<double, std::string_view>;
    return std::max({Limit{fixed, "start-up"}, Limit{sm, "the busiest SM"}, Limit{latency, "one block's latency"},
                     Limit{memory, "memory"}, Limit{l2, "L2"}, Limit{power, "power"}})
        .second;
}

Estimate uncorrected_estimate(const Plan& plan, const Gpu& gpu, const Workload& work, const CostConstants& constants) {
    const GemmConfig& config = plan.config;
    const Tiling& tiling = config.tiling;
    const Step step = step_of(config, work, constants);
    const double slowness = (tiling.rotated ? constants.rotated_slowness : 1) *
                            (tiling.overlaps_epilogue ? constants.deferring_slowness : 1);

    const double tensor_cycle = config.scaled() ? constants.scaled_tensor_cycle : constants.tensor_cycle;
    const double scaling = work.busy_warpgroups * tiling.subtiles() * step.scaling_instructions;
    const double sm_step =
        slowness * smooth_max({tensor_cycle * step.tensor_cycles + constants.scaling_overlap * scaling,
                               constants.shared_cycle * step.shared_cycles, constants.scaling_instruction * scaling}) +
        constants.stage;

    // With two partials, a warpgroup waits for its own scaling only where its unrolled run of pieces ends.
    const double exposed = tiling.partials == 2 ? 1.0 / tiling.unroll : tiling.subtiles();
    const double gap =
        config.scaled() ? constants.subtile + constants.subtile_instruction * step.scaling_instructions : 0;
    const double fp4_gap = constants.fp4_subtile + constants.fp4_subtile_row * tiling.width +
                           (config.folds_in_registers() ? constants.folding_subtile : 0);
    const double chain = tensor_cycle * 2 * tiling.right_rows() * tiling.left_parts +
                         (config.fp4() && tiling.swap_ab() ? fp4_gap : exposed * gap);
    const bool paired = plan.schedule.multicast != Multicast::kNone;
    const double refill =
        (constants.load + (paired ? constants.multicast_load : 0) + sm_step) / plan.layout.buffering.stages;
    const double block_step =
        smooth_max({tiling.dequant_warpgroups > 0 ? constants.dequant_step : constants.step, slowness * chain,
                    work.tiles_per_cta * work.k_blocks > plan.layout.buffering.stages ? refill : 0});

    const double stored = work.stored_rows * tiling.n() * bytes_of(config.d) / plan.schedule.split_k / 1024;
    const double per_tile = constants.tile + (config.d == DType::kFP32 ? stored * constants.float_store_kilobyte : 0) +
                            (tiling.swap_ab() ? stored * constants.swap_ab_store_kilobyte : 0);
    const double last_store = per_tile + stored * constants.store_kilobyte;
    const double deferred_store =
        per_tile + stored * constants.deferred_store_kilobyte + (tiling.rotated ? constants.rotated_tile : 0);
    const double stores = (work.tiles_per_cta - 1) * (tiling.overlaps_epilogue ? deferred_store : last_store);

    const bool crowded = plan.schedule.split_k > 2 && tiling.max_ctas_per_sm > work.ctas_on_sm &&
                         2 * plan.schedule.clusters > gpu.cluster_capacity.at(plan.schedule.split_k);
    const double crowding = 1 + (crowded ? constants.crowded_slowness : 0);

    const double steps = work.tiles * work.k_blocks;
    const double l2_megabytes = (steps * work.fetched_rows * kBlockBytes + work.written_bytes) / 1e6;
    const double step_energy =
        (config.scaled() ? constants.power_scaled_tensor_cycle : constants.power_tensor_cycle) * step.tensor_cycles +
        constants.power_shared_cycle * step.shared_cycles + constants.power_scaling_instruction * scaling;
    const Estimate parts{.fixed = fixed_time(plan, work, gpu, constants) + last_store,
                         .sm = crowding * work.tiles_on_sm * work.k_blocks * sm_step + stores,
                         .latency = work.tiles_per_cta * work.k_blocks * block_step + stores,
                         .memory = memory_time(plan, work, gpu, constants),
                         .l2 = constants.l2_megabyte * l2_megabytes,
                         .power = slowness * step_energy * steps / gpu.sms +
                                  constants.power_l2_megabyte * l2_megabytes +
                                  constants.power_memory_megabyte * memory_bytes(plan, work, constants) / 1e6};
    return scaled(parts, 1 + handicap(plan, constants));
}

Estimate estimate(const Plan& plan, const Gpu& gpu) {
    const Workload work = workload_of(plan, gpu);
    const Estimate parts = uncorrected_estimate(plan, gpu, work, kFittedConstants);
    return scaled(parts, correction(plan, gpu, work, parts));
}

}  // namespace gemmsmith::plan
