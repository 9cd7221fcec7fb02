// Plans that widen MXFP8 and MXFP4 to BF16 in the workspace (kernels/sm90/gemm/widen.cuh). With many rows, that and a
// BF16 GEMM are faster than two FMAs for each result and 32 of K.
//
// Such a GemmPlan is that of the BF16 GEMM, and its `widening` has the two launches before it.
#pragma once

#include "backends/sm90/plan.h"

namespace gemmsmith::sm90 {

struct Widening {
    cuda::LaunchShape launch;
    GemmPlan exact;  // runs in place of the BF16 GEMM, if that would change a value
    double us = 0;   // what the two add to the estimate
};

// Whether the request has such plans at all.
bool can_widen(const launch::Request& request);

// For a request with plain MXFP4 weights: whether widening them beats the kernels for prepacked ones, so that those
// are worth unpacking.
bool outruns_prepacked(const launch::Request& request);

// Nothing if the choice cannot run this request.
std::optional<GemmPlan> widened_plan(const Choice& choice, const launch::Request& request, const Gpu& gpu);

void add_widened_plans(std::vector<GemmPlan>& plans, const launch::Request& request, const Gpu& gpu);

// Puts the two launches before the BF16 GEMM's.
void add_widening(launch::Plan& plan, const GemmPlan& gemm);

void bind_widened(const GemmPlan& plan, const GemmProblem& problem, launch::Binding& binding);

std::vector<jit::KernelSource> widening_kernels();

}  // namespace gemmsmith::sm90
