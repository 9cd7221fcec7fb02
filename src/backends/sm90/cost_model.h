// Estimates a plan's time from what it asks of each part of the GPU. It holds no table of shapes.
#pragma once

#include <array>
#include <string_view>

#include "backends/sm90/plan.h"
#include "backends/sm90/workload.h"

namespace gemmsmith::plan {

// All in microseconds, or microseconds for each unit named.
struct CostConstants {
    // Once a launch.
    double launch;
    double cold_start;  // more, when the previous kernel leaves no room to set up early
    double second_cta;  // more, with two blocks of one kernel on an SM
    double pair;
    double split_k;
    double split_rank;      // each block of the cluster
    double split_kilobyte;  // that a block receives
    double first_kilobyte;  // of the first stage, which nothing hides
    double prefetch_gain;   // less, when weights are prefetched
    double layout_lookup;   // before the first tile of a grouped product

    // An SM's throughput, for one block of K.
    double tensor_cycle;
    double scaled_tensor_cycle;
    double shared_cycle;
    double row_scale_read;       // shared cycles for each scale of the right operand that a warpgroup reads
    double scaling_instruction;  // of a warp
    double scaling_overlap;      // more for each, since it also holds up the tensor cores
    double rotated_slowness;     // over the plain loop's time
    double deferring_slowness;   // likewise
    double stage;                // the producers' share of an SM
    double crowded_slowness;     // more, when clusters of three or more may double up on an SM

    // One block's latency, for one block of K.
    double step;
    double subtile;  // from the end of a wgmma until the warpgroup's next one starts
    double subtile_instruction;
    double load;            // from a stage's release until it is full again
    double multicast_load;  // more, when it also waits for the other block of a pair

    // Once a tile.
    double tile;
    double rotated_tile;
    double store_kilobyte;
    double deferred_store_kilobyte;
    double swap_ab_store_kilobyte;  // more for a tile that is turned over
    double float_store_kilobyte;    // more for FP32, which is mostly added to d

    // The whole GPU's throughput.
    double memory_slowness;  // over the peak rate's time
    double written_slowness;
    double narrow_write_slowness;  // more for a patch one line wide, and in proportion for wider ones
    double idle_sm_slowness;       // more if all SMs were idle, since fewer cannot keep the memory busy
    double tail_slowness;          // the same for blocks that are idle in the last of several rounds
    double float_slowness;         // more for FP32, which is mostly read too
    double float_burst;            // each squared kilobyte of an FP32 tile, which reaches memory in one burst
    double round_trip;  // each time that a block's stages are refilled; few bytes in flight slow the memory down
    double l2_megabyte;
    double refetched_slowness;         // of the larger operand, which blocks ask for again while it is still on its way
    double missed_slowness;            // of what they ask for again so much later that it has left L2
    double multicast_miss_slowness;    // more for a pair that shares a, whose blocks wait for each other
    double power_tensor_cycle;         // the power limit, for each SM's cycle of work
    double power_scaled_tensor_cycle;  // FP8
    double power_shared_cycle;
    double power_scaling_instruction;
    double power_l2_megabyte;
    double power_memory_megabyte;

    // FP4 weights.
    double fp4_instructions;          // of a skinny warp, for each block of K
    double fp4_row_instructions;      // more for each row of a
    double folding_instructions;      // more, when it folds the scales
    double folding_row_instructions;  // in place of `fp4_row_instructions`
    double fp4_subtile;               // in place of `piece`
    double fp4_subtile_row;
    double folding_subtile;  // more, for its barrier
    double dequant_cycles;   // of shared memory, for each row of b
    double dequant_step;     // in place of `step`
    double dequant_start;

    // A share of the whole estimate.
    double multicast_stream_slowness;  // for a pair that shares a small a, whose blocks wait for each other's weights
};

struct NamedConstant {
    std::string_view name;
    double CostConstants::*member;
};

extern const std::array<NamedConstant, sizeof(CostConstants) / sizeof(double)> kConstantNames;

// The time is `fixed` and a smooth maximum of the rest, which are what would limit the plan if nothing else did.
struct Estimate {
    double fixed;
    double sm;
    double latency;
    double memory;
    double l2;
    double power;

    [[nodiscard]] double total() const;
    [[nodiscard]] std::string_view limit() const;
};

// bench/fit.py fits them to the times that bench/sweep.py measures.
const CostConstants& fitted_constants();

Estimate uncorrected_estimate(const Plan& plan, const Gpu& gpu, const Workload& work, const CostConstants& constants);

// With the fitted constants, and backends/sm90/correction.h.
Estimate estimate(const Plan& plan, const Gpu& gpu);

}  // namespace gemmsmith::plan
