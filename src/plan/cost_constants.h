// Written by bench/fit.py.
#pragma once

#include "plan/cost_model.h"

namespace gemmsmith::plan {

constexpr CostConstants kFittedConstants{
    .launch = 1.396,
    .cold_start = 0.4202,
    .second_resident = 0.1498,
    .pair = 0.1665,
    .split = 0.1832,
    .split_rank = 0.0156,
    .split_kilobyte = 0.02995,
    .first_kilobyte = 0.03923,
    .tensor_cycle = 0.0004961,
    .scaled_tensor_cycle = 0.0002139,
    .shared_cycle = 0.0005388,
    .row_scale_read = 1.206,
    .scaling_instruction = 0.000961,
    .scaling_overlap = 0.0002006,
    .rotated_slowness = 0.9274,
    .step = 0.09215,
    .piece = 0.003136,
    .piece_instruction = 0.003106,
    .load = 0.9399,
    .pair_load = 0.1403,
    .tile = 0.3173,
    .rotated_tile = 0.2129,
    .store_kilobyte = 0.01726,
    .deferred_store_kilobyte = 0.01312,
    .float_store_kilobyte = 0.001074,
    .memory_slowness = 1.058,
    .written_slowness = 0.7795,
    .idle_sm_slowness = 0.08195,
    .float_slowness = 0.8458,
    .float_burst = 0.0004108,
    .round_trip = 0.06097,
    .l2_megabyte = 0.08457,
    .refetched_megabyte = 0.03835,
    .missed_slowness = 0.1941,
    .power_tensor_cycle = 0.0001809,
    .power_scaled_tensor_cycle = 0.0002538,
    .power_shared_cycle = 1.467e-05,
    .power_scaling_instruction = 9.486e-05,
    .power_l2_megabyte = 0.005212,
    .power_memory_megabyte = 0.1889,
    .fp4_instructions = 70,
    .fp4_row_instructions = 1.7,
    .fp4_piece = 0.16,
    .fp4_piece_row = 0.002,
    .expander_cycles = 1,
    .expander_step = 0.28,
    .expander_start = 0.4,
};

}  // namespace gemmsmith::plan
