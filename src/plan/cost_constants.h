// Written by bench/fit.py.
#pragma once

#include "plan/cost_model.h"

namespace gemmsmith::plan {

constexpr CostConstants kFittedConstants{
    .launch = 1.9,
    .cold_start = 0.7,
    .pair = 0.1,
    .split = 0.2,
    .split_rank = 0.02,
    .split_kilobyte = 0.025,
    .first_kilobyte = 0.01,
    .tensor_cycle = 0.00052,
    .scaled_tensor_cycle = 0.00052,
    .shared_cycle = 0.00048,
    .scaling_instruction = 0.001,
    .scaling_overlap = 0.0002,
    .rotated_slowness = 0.983,
    .step = 0.1,
    .piece = 0.06,
    .piece_instruction = 0.0008,
    .load = 0.8,
    .tile = 0.1,
    .rotated_tile = 0.11,
    .store_kilobyte = 0.015,
    .deferred_store_kilobyte = 0.006,
    .memory_slowness = 1.07,
    .written_slowness = 1.1,
    .l2_megabyte = 0.08,
    .power_tensor_cycle = 0.0005,
    .power_shared_cycle = 0.0001,
    .power_scaling_instruction = 0.0002,
    .power_l2_megabyte = 0.01,
};

}  // namespace gemmsmith::plan
