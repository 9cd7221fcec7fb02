// Plans for the portable GEMM (kernels/portable/gemm/), and its catalogue.
#pragma once

#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

#include "backends/sm90/cost_model.h"
#include "backends/sm90/plan.h"
#include "kernels/portable/gemm/config.h"

namespace gemmsmith::plan {

struct PortableChoice {
    PortableTiling tiling;
    int ctas_per_sm = 1;  // blocks on an SM, which share its shared memory
    int stages = 0;       // 0 for as many as fit
};

// Its members mean what those of a Plan do.
struct PortablePlan {
    Request request;
    PortableChoice choice;
    std::optional<cuda::LaunchShape> k_table;
    std::optional<RepackStep> repack_a;
    std::optional<RepackStep> repack_b;
    std::size_t workspace_bytes = 0;

    PortableConfig config;
    ScheduleShape schedule;
    cuda::LaunchShape launch;
    bool pdl_trigger = true;
    double estimated_us = 0;
};

// Whether Hopper has no kernel of its own for the product.
bool needs_portable_gemm(const GemmProblem& problem);

// Nothing if the choice cannot run this request.
std::optional<PortablePlan> plan_with(const PortableChoice& choice, const Request& request, const Gpu& gpu);

// The fastest by the estimate first. There is at least one.
std::vector<PortablePlan> ranked_portable_plans(const Request& request, const Gpu& gpu);

Estimate estimate(const PortablePlan& plan, const Gpu& gpu);

// For serving: E4M3 or BF16 operands, and E4M3 with FP4 weights.
std::vector<PortableConfig> portable_gemms(bool serving_only);

// As in plan_text.h.
std::ostream& operator<<(std::ostream& out, const PortablePlan& plan);
std::string headline_of(const PortablePlan& plan);
std::string fields_of(const PortableChoice& choice);
PortablePlan portable_plan_from_fields(std::string_view fields, const Request& request, const Gpu& gpu);

}  // namespace gemmsmith::plan
