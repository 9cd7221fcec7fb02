// Estimates the time of a plan for prepacked weights, from what it asks of the SMs and of memory.
#pragma once

#include "backends/sm90/packed/plan.h"

namespace gemmsmith::sm90::packed {

constexpr double kWeightBytes = 17.0 / 32;  // with its share of a scale

// In microseconds, or in microseconds for each unit that is named. A slowness is a factor or a share of one.
// bench/fit_packed.py fits them to the times that `bench/sweep.py --packed` measures.
struct CostConstants {
    // Once per launch.
    double launch;
    double cold_start;  // more, when the next kernel cannot start beside this one
    double second_cta;  // more for each further CTA of one kernel on an SM
    double wide_start;  // more for the wide tiling, whose first stage must be expanded
    double layout_lookup;
    double split_k;
    double split_rank;  // for each CTA of the cluster
    double split_row;   // for each row of a and warpgroup

    // An SM's throughput, for a subtile of 64 rows of b and a block of K. wgmma and the other instructions overlap very
    // little, so their times add up. Each `row` is more for each row of a.
    double least_subtile;  // to expand the weights, for however few rows
    double subtile;
    double row;
    double paired_subtile;  // where two subtiles share the scales of a
    double paired_row;
    double step_subtile;  // where a has blocks of 32
    double step_row;
    double paired_step_row;
    double stored_row;        // once per subtile
    double stall_slowness;    // more with one warpgroup on the SM, and in inverse proportion with several
    double crowded_slowness;  // more, when clusters of three or more may double up on an SM

    // One CTA's latency.
    double subtile_latency;  // more for each block of K, unless another warpgroup covers it
    double load;             // from a stage's release until it is full again
    double tile;
    double fullest_share;  // of the fullest tile in the time of a single wave
    double group_tile;     // the least that a CTA takes for a group's tile

    // The wide tiling, for a block of K. Each `part` is more for each 64 rows of a.
    double wide_block;
    double wide_part;
    double wide_step_block;
    double wide_step_part;
    double wide_stored_part;  // once per tile
    double multicast_slowness;

    // The whole GPU's throughput.
    double memory_slowness;  // over the peak rate's time
    double most_megabytes;   // in a microsecond, however fast the memory
    double reread_slowness;  // of a, which each column of tiles reads again from L2
    double written_slowness;

    GEMMSMITH_FIELDS(launch, cold_start, second_cta, wide_start, layout_lookup, split_k, split_rank, split_row,
                     least_subtile, subtile, row, paired_subtile, paired_row, step_subtile, step_row, paired_step_row,
                     stored_row, stall_slowness, crowded_slowness, subtile_latency, load, tile, fullest_share,
                     group_tile, wide_block, wide_part, wide_step_block, wide_step_part, wide_stored_part,
                     multicast_slowness, memory_slowness, most_megabytes, reread_slowness, written_slowness)
};

double memory_us(double bytes, const Gpu& gpu, const CostConstants& constants);

// For a plan without slots.
launch::Estimate persistent_estimate(const GemmPlan& plan, const Gpu& gpu, const CostConstants& constants);

// With the fitted constants.
launch::Estimate estimate(const GemmPlan& plan, const Gpu& gpu);
bool gains_by_fusing(const launch::Request& request, const Gpu& gpu);

}  // namespace gemmsmith::sm90::packed
