#include "backends/sm90/cost_model.h"

#include <algorithm>
#include <cmath>

#include "backends/sm90/correction.h"
#include "backends/sm90/cost_constants.h"
#include "backends/sm90/slot_plan.h"
#include "backends/sm90/step_plan.h"
#include "backends/sm90/widening.h"

namespace gemmsmith::sm90 {
namespace {

using launch::smooth_max;

// One iteration of a tile's mainloop.
struct Step {
    double tensor_cycles;
    double shared_cycles;         // shared memory moves 128 bytes a cycle, for wgmma, TMA and the scales alike
    double scaling_instructions;  // of one warp, for one MMA subtile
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
    } else if (config.b_row_scales() || (config.scaled() && tiling.swap_ab())) {
        step.shared_cycles += constants.row_scale_read * work.busy_warpgroups * tiling.right_rows();
        step.scaling_instructions = tiling.width * (config.b_row_scales() ? 1 : 0.75);
    } else if (config.scaled()) {
        // A b with a scale for each channel needs a few less, but is ranked like the 128 x 128 blocks that were timed.
        const int segments = (config.has_column_scale() ? GemmConfig{.tiling = tiling} : config).segments();
        step.scaling_instructions = tiling.width / 2.0 + 2.0 * segments / tiling.right_parts;
    }
    step.shared_cycles += constants.dequant_cycles * tiling.dequant_warpgroups * tiling.n();
    return step;
}

double fixed_time(const GemmPlan& plan, const Workload& work, const Gpu& gpu, const CostConstants& constants) {
    const ScheduleShape& shape = plan.schedule;
    const bool leaves_room =
        2 * shape.clusters <= gpu.cluster_capacity.at(shape.cluster_size()) * plan.config.tiling.max_ctas_per_sm;
    double time = constants.launch + (leaves_room ? 0 : constants.cold_start) +
                  (shape.multicast == Multicast::kNone ? 0 : constants.multicast) +
                  constants.first_kilobyte * (work.loaded_rows + work.b_share * shape.tile_n) * kBlockBytes / 1024 +
                  constants.dequant_start * plan.config.tiling.dequant_warpgroups;
    time += plan.config.has_known_tiles() ? 0 : constants.layout_lookup;
    time -= plan.prefetch_fills_gap ? constants.prefetch_gain : 0;
    time += work.ctas_on_sm > 1 ? constants.second_cta : 0;
    if (shape.split_k > 1) {
        time += constants.split_k + constants.split_rank * shape.split_k +
                constants.split_kilobyte * work.ctas_on_sm * reduction_buffer_bytes(plan.config, shape.split_k) / 1024;
    }
    return time;
}

// Bytes read, written and missed in L2, each weighted by how slowly it moves.
double memory_bytes(const GemmPlan& plan, const Workload& work, const CostConstants& constants) {
    const double lines = plan.schedule.cluster_tile_n() * plan.config.d_bytes() / 128.0;
    const double written = constants.written_slowness + constants.narrow_write_slowness / lines +
                           (plan.config.epilogue.d == DType::kFP32 ? constants.float_slowness : 0);
    const double missed = constants.missed_slowness + constants.multicast_miss_slowness * work.multicast_a;
    return constants.memory_slowness * work.read_bytes + written * work.written_bytes + missed * work.missed_bytes;
}

double memory_time(const GemmPlan& plan, const Workload& work, const Gpu& gpu, const CostConstants& constants) {
    const double idle = std::max(0.0, 1 - std::min<double>(work.tiles, plan.launch.ctas) / gpu.sms);
    const double tail = work.tiles_per_cta > 1 ? 1 - work.tiles / (work.tiles_per_cta * plan.launch.ctas) : 0;
    const double refills = work.tiles * work.k_blocks / plan.launch.ctas / plan.layout.buffering.stages;
    const double burst = plan.config.epilogue.d == DType::kFP32
                             ? work.ctas_on_sm * work.stored_rows * plan.schedule.tile_n * 4 / 1024
                             : 0;
    return (1 + constants.idle_sm_slowness * idle + constants.tail_slowness * tail) *
               memory_bytes(plan, work, constants) / gpu.memory_bytes_per_us +
           constants.refetched_slowness * work.refetched_bytes / gpu.memory_bytes_per_us +
           constants.round_trip * refills + constants.float_burst * work.tiles_per_cta * burst * burst;
}

// A share by which the whole estimate grows.
double multicast_penalty(const GemmPlan& plan, const CostConstants& constants) {
    const launch::Request& request = plan.request;
    const bool rereads_weights = request.m > plan.schedule.tile_m && request.m < request.n / 4;
    return request.grouping == Grouping::kNone && rereads_weights && plan.choice.multicast == Multicast::kA
               ? constants.multicast_stream_slowness
               : 0;
}

// From bench/fusions.py on an H200. With them a prologue is chosen up to about 64 blocks, or with a gate 8.
double prologue_time(const GemmPlan& plan, const Workload& work) {
    constexpr double kQuantizeUs = 0.015;  // for each row's block of K
    constexpr double kGateUs = 0.12;
    if (!plan.config.has_prologue()) {
        return 0;
    }
    const double blocks = work.ctas_on_sm * plan.request.m * plan.resident_a.blocks;
    return blocks * (plan.config.prologue == PrologueKind::kGate ? kGateUs : kQuantizeUs);
}

// Each CTA writes one partial sum and reads one, and CTAs at different places in K share less in L2. From 17 GEMMs of
// 55 to 650 us on an H200.
double stream_k_time(const GemmPlan& plan, const Estimate& estimate) {
    return plan.config.tiling.streams_k ? 9 + 0.015 * estimate.total() : 0;
}

Estimate scaled(const Estimate& parts, double factor) {
    const auto [fixed, sm, latency, memory, l2, power] = parts;
    return {factor * fixed, factor * sm, factor * latency, factor * memory, factor * l2, factor * power};
}

}  // namespace

Estimate uncorrected_estimate(const GemmPlan& plan, const Gpu& gpu, const Workload& work,
                              const CostConstants& constants) {
    const GemmConfig& config = plan.config;
    const Tiling& tiling = config.tiling;
    const Step step = step_of(config, work, constants);
    // The warps that gather 128 rows hold the mainloop back, by 20% to 25% on an H200.
    const double gather_slowness = config.a_gathered && tiling.m() > kMmaRows ? 1.25 : 1;
    const double slowness = gather_slowness * (tiling.rotated ? constants.rotated_slowness : 1) *
                            (tiling.overlaps_epilogue ? constants.overlap_slowness : 1);

    const double tensor_cycle = config.scaled() ? constants.scaled_tensor_cycle : constants.tensor_cycle;
    const double scaling = work.busy_warpgroups * tiling.subtiles() * step.scaling_instructions;
    const double sm_step =
        slowness * smooth_max({tensor_cycle * step.tensor_cycles + constants.scaling_overlap * scaling,
                               constants.shared_cycle * step.shared_cycles, constants.scaling_instruction * scaling}) +
        constants.stage;

    // With two partial accumulators, promotion stalls a warpgroup's wgmmas only once in each unrolled run of subtiles.
    const double exposed = tiling.partials == 2 ? 1.0 / tiling.unroll : tiling.subtiles();
    const double gap =
        config.scaled() ? constants.subtile + constants.subtile_instruction * step.scaling_instructions : 0;
    const double fp4_gap = constants.fp4_subtile + constants.fp4_subtile_row * tiling.width +
                           (config.folds_in_registers() ? constants.folding_subtile : 0);
    const double chain = tensor_cycle * 2 * tiling.right_rows() * tiling.left_parts +
                         (config.fp4() && tiling.swap_ab() ? fp4_gap : exposed * gap);
    const bool multicasts = plan.schedule.multicast != Multicast::kNone;
    const double refill =
        (constants.load + (multicasts ? constants.multicast_load : 0) + sm_step) / plan.layout.buffering.stages;
    const double cta_step =
        smooth_max({tiling.dequant_warpgroups > 0 ? constants.dequant_step : constants.step, slowness * chain,
                    work.tiles_per_cta * work.k_blocks > plan.layout.buffering.stages ? refill : 0});

    const double stored = work.stored_rows * tiling.n() * config.d_bytes() / plan.schedule.split_k / 1024;
    const double per_tile = constants.tile +
                            (config.epilogue.d == DType::kFP32 ? stored * constants.float_store_kilobyte : 0) +
                            (tiling.swap_ab() ? stored * constants.swap_ab_store_kilobyte : 0);
    const double last_store = per_tile + stored * constants.store_kilobyte;
    const double overlapped_store =
        per_tile + stored * constants.overlapped_store_kilobyte + (tiling.rotated ? constants.rotated_tile : 0);
    const double stores =
        std::max(0.0, work.tiles_per_cta - 1) * (tiling.overlaps_epilogue ? overlapped_store : last_store);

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
                         .latency = work.tiles_per_cta * work.k_blocks * cta_step + stores,
                         .memory = memory_time(plan, work, gpu, constants),
                         .l2 = constants.l2_megabyte * l2_megabytes,
                         .power = slowness * step_energy * steps / gpu.sms +
                                  constants.power_l2_megabyte * l2_megabytes +
                                  constants.power_memory_megabyte * memory_bytes(plan, work, constants) / 1e6};
    return scaled(parts, 1 + multicast_penalty(plan, constants));
}

Estimate estimate(const GemmPlan& plan, const Gpu& gpu) {
    if (plan.config.has_slots()) {
        return slot_estimate(plan, gpu);
    }
    const Workload work = workload_of(plan, gpu);
    const Estimate parts = uncorrected_estimate(plan, gpu, work, kFittedConstants);
    if (plan.config.has_step_scales()) {
        return step_estimate(plan, gpu, work, parts);
    }
    Estimate corrected = scaled(parts, correction(plan, gpu, work, parts));
    corrected.fixed += prologue_time(plan, work) + stream_k_time(plan, corrected);
    corrected.fixed += plan.widening ? plan.widening->us : 0;
    return corrected;
}

}  // namespace gemmsmith::sm90
