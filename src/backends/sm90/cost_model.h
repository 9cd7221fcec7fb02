// Estimates a plan's time from what it asks of each part of the GPU. It holds no table of shapes.
#pragma once

#include "backends/sm90/plan.h"
#include "launch/planning.h"

namespace gemmsmith::sm90 {

using launch::Estimate;

// How much work a plan is. For groups, whose sizes only the GPU knows, these are expected values.
struct Workload {
    double tiles;          // over all CTAs; with split-K, each slice counts
    double tiles_per_cta;  // of the busiest CTA
    double tiles_on_sm;
    double ctas_on_sm;
    double multicast_a;  // the share of the tiles that receive a by multicast
    double multicast_b;

    double b_share;  // the bytes of a row of b over those of a row of a

    // Of an average tile.
    double k_blocks;
    double busy_warpgroups;
    double loaded_rows;   // of a
    double fetched_rows;  // of a and b that its CTA asks L2 for
    double stored_rows;

    double refetched_bytes;  // of the larger operand, beyond its size
    double missed_bytes;     // of those, the ones that L2 may have lost
    double read_bytes;       // from memory
    double written_bytes;
};

Workload workload_of(const GemmPlan& plan, const Gpu& gpu);

// In microseconds, or in microseconds for each unit that is named. A slowness is a factor or a share of one.
// bench/fit.py fits them to the times that bench/sweep.py measures.
struct CostConstants {
    // Once per launch.
    double launch;
    double cold_start;  // more, when the previous kernel leaves no room for an early prologue
    double second_cta;  // more, with two CTAs of one kernel on an SM
    double multicast;
    double split_k;
    double split_rank;      // for each CTA of the cluster
    double split_kilobyte;  // of a CTA's DSMEM reduction buffer
    double first_kilobyte;  // of the first stage, which nothing hides
    double prefetch_gain;   // less, when weights are prefetched
    double layout_lookup;   // before the first tile of a grouped GEMM

    // An SM's throughput, for one mainloop iteration.
    double tensor_cycle;
    double scaled_tensor_cycle;
    double shared_cycle;
    double row_scale_read;       // shared cycles for each scale of the right operand that a warpgroup reads
    double scaling_instruction;  // of a warp
    double scaling_overlap;      // more for each, since it also holds up the tensor cores
    double rotated_slowness;     // over the plain mainloop's time
    double overlap_slowness;     // the same, for an overlapped epilogue
    double stage;                // the producers' share of an SM
    double crowded_slowness;     // more, when clusters of three or more may double up on an SM

    // One CTA's latency, for one mainloop iteration.
    double step;
    double subtile;  // from the end of a wgmma until the warpgroup's next one starts
    double subtile_instruction;
    double load;            // from a stage's release until it is full again
    double multicast_load;  // more, when it also waits for the other CTA of its cluster

    // Once per tile.
    double tile;
    double rotated_tile;
    double store_kilobyte;
    double overlapped_store_kilobyte;
    double swap_ab_store_kilobyte;  // more for a swap-AB tile, which is stored transposed
    double float_store_kilobyte;    // more for FP32, which is mostly added to d

    // The whole GPU's throughput.
    double memory_slowness;  // over the peak rate's time
    double written_slowness;
    double narrow_write_slowness;  // more for a cluster tile one cache line wide, and in proportion for wider ones
    double idle_sm_slowness;       // more if all SMs were idle, since fewer cannot keep the memory busy
    double tail_slowness;          // the same for CTAs that are idle in the tail wave
    double float_slowness;         // more for FP32, which is mostly read too
    double float_burst;            // each squared kilobyte of an FP32 tile, which reaches memory in one burst
    double round_trip;  // each time that a CTA's stages are refilled; few bytes in flight slow the memory down
    double l2_megabyte;
    double refetched_slowness;         // of the larger operand, which CTAs request again while it is in flight
    double missed_slowness;            // of what they ask for again so much later that it has left L2
    double multicast_miss_slowness;    // more when a is multicast, since the CTAs wait for each other
    double power_tensor_cycle;         // the power limit, for each SM's cycle of work
    double power_scaled_tensor_cycle;  // FP8
    double power_shared_cycle;
    double power_scaling_instruction;
    double power_l2_megabyte;
    double power_memory_megabyte;

    // FP4 weights.
    double fp4_instructions;          // of a swap-AB warp, for each mainloop iteration
    double fp4_row_instructions;      // more for each row of a
    double folding_instructions;      // more, when it folds the scales into the values
    double folding_row_instructions;  // in place of `fp4_row_instructions`
    double fp4_subtile;               // in place of `subtile`
    double fp4_subtile_row;
    double folding_subtile;  // more, for its barrier
    double dequant_cycles;   // of shared memory, for each row of b
    double dequant_step;     // in place of `step`
    double dequant_start;

    // A share of the whole estimate.
    double multicast_stream_slowness;  // when a small a is multicast, the CTAs wait for each other's weights

    GEMMSMITH_FIELDS(launch, cold_start, second_cta, multicast, split_k, split_rank, split_kilobyte, first_kilobyte,
                     prefetch_gain, layout_lookup, tensor_cycle, scaled_tensor_cycle, shared_cycle, row_scale_read,
                     scaling_instruction, scaling_overlap, rotated_slowness, overlap_slowness, stage, crowded_slowness,
                     step, subtile, subtile_instruction, load, multicast_load, tile, rotated_tile, store_kilobyte,
                     overlapped_store_kilobyte, swap_ab_store_kilobyte, float_store_kilobyte, memory_slowness,
                     written_slowness, narrow_write_slowness, idle_sm_slowness, tail_slowness, float_slowness,
                     float_burst, round_trip, l2_megabyte, refetched_slowness, missed_slowness, multicast_miss_slowness,
                     power_tensor_cycle, power_scaled_tensor_cycle, power_shared_cycle, power_scaling_instruction,
                     power_l2_megabyte, power_memory_megabyte, fp4_instructions, fp4_row_instructions,
                     folding_instructions, folding_row_instructions, fp4_subtile, fp4_subtile_row, folding_subtile,
                     dequant_cycles, dequant_step, dequant_start, multicast_stream_slowness)
};

Estimate uncorrected_estimate(const GemmPlan& plan, const Gpu& gpu, const Workload& work,
                              const CostConstants& constants);

// With the fitted constants, and backends/sm90/correction.h.
Estimate estimate(const GemmPlan& plan, const Gpu& gpu);

}  // namespace gemmsmith::sm90
