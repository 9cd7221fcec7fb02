// The costs of the GEMMs of kernels/sm90/packed/slot_gemm.cuh, from expert layers on an H100 and an H200.
#pragma once

#include "backends/sm90/packed/plan.h"

namespace gemmsmith::sm90::packed {

launch::Estimate slot_estimate(const GemmPlan& plan, const Gpu& gpu);

// Slots expand an expert again for each of its tokens, where sorting costs four more kernels.
bool slots_beat_sorting(const GemmPlan& first, const Gpu& gpu);

}  // namespace gemmsmith::sm90::packed
