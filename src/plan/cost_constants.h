// Written by bench/fit.py.
#pragma once

#include "plan/cost_model.h"

namespace gemmsmith::plan {

constexpr CostConstants kFittedConstants{
    .launch = 1.152,
    .cold_start = 0.3326,
    .pair = 0.1121,
    .split = 0.1785,
    .split_rank = 0.01864,
    .split_kilobyte = 0.02592,
    .first_kilobyte = 0.04141,
    .tensor_cycle = 0.0004337,
    .scaled_tensor_cycle = 0.0001915,
    .shared_cycle = 0.0005465,
    .scaling_instruction = 0.001018,
    .scaling_overlap = 0.0002,
    .rotated_slowness = 0.983,
    .step = 0.1056,
    .piece = 0.03286,
    .piece_instruction = 0.002761,
    .load = 0.9033,
    .pair_load = 0.09546,
    .tile = 0.2966,
    .rotated_tile = 0.11,
    .store_kilobyte = 0.01265,
    .deferred_store_kilobyte = 0.00643,
    .float_store_kilobyte = 0.01815,
    .memory_slowness = 1.135,
    .written_slowness = 1.327,
    .round_trip = 0.1222,
    .l2_megabyte = 0.08893,
    .refetched_megabyte = 0.01713,
    .power_tensor_cycle = 0.0002668,
    .power_scaled_tensor_cycle = 0.0004092,
    .power_shared_cycle = 0.0001001,
    .power_scaling_instruction = 0.0002049,
    .power_l2_megabyte = 0.009226,
};

}  // namespace gemmsmith::plan
