// Written by bench/fit_packed.py.
#pragma once

#include "backends/sm90/packed/cost_model.h"

namespace gemmsmith::sm90::packed {

constexpr CostConstants kFittedConstants{
    .launch = 1.15,
    .cold_start = 0.6613,
    .second_cta = 0.09472,
    .wide_start = 0.5736,
    .layout_lookup = 2.162,
    .split_k = 0.1634,
    .split_rank = 0.03368,
    .split_row = 0.00698,
    .least_subtile = 0.1005,
    .subtile = 0.1012,
    .row = 0.0005857,
    .paired_subtile = 0.0341,
    .paired_row = 0.001206,
    .step_subtile = 0.1232,
    .step_row = 0.00189,
    .paired_step_row = 0.0009768,
    .stored_row = 0.004226,
    .stall_slowness = 0.5276,
    .crowded_slowness = 0.03737,
    .subtile_latency = 0.04509,
    .load = 0.886,
    .tile = 0.6503,
    .fullest_share = 0.5629,
    .group_tile = 0.773,
    .wide_block = 0.3588,
    .wide_part = 0.1053,
    .wide_step_block = 0.1818,
    .wide_step_part = 0.313,
    .wide_stored_part = 0.4706,
    .multicast_slowness = 0.9965,
    .memory_slowness = 1.11,
    .most_megabytes = 3.795,
    .reread_slowness = 0.1425,
    .written_slowness = 1.118,
};

}  // namespace gemmsmith::sm90::packed
