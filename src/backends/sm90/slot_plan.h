// The part of the planner for requests whose grouping has slots.
#pragma once

#include "backends/sm90/plan.h"
#include "launch/planning.h"

namespace gemmsmith::sm90 {

// How many slots name a local expert, if all experts are equally popular.
double local_slots(const launch::Request& request);
// Of those, how many name one that another slot has named already. It takes a layer's first GEMM.
double repeating_slots(const launch::Request& first);

// Nothing if the choice cannot run the request. Its split_k is how many CTAs divide a token's slots.
std::optional<GemmPlan> slot_plan(const Choice& choice, const launch::Request& request, const Gpu& gpu);

launch::Estimate slot_estimate(const GemmPlan& plan, const Gpu& gpu);

// For the first GEMM of an expert layer: whether the layer is faster slot by slot, which reads an expert's weights
// once for each of its slots, than with its slots sorted by expert.
bool slots_beat_sorting(const GemmPlan& first, const Gpu& gpu);

}  // namespace gemmsmith::sm90
