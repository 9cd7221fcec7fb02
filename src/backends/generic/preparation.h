// Plans and binds the launches that every backend needs before its GEMM kernel: the table of groups along K, and
// the repacks of operands that cannot be read in place.
#pragma once

#include <optional>

#include "core/gpu.h"
#include "kernels/generic/repack/params.h"
#include "launch/plan.h"

namespace gemmsmith {

jit::KernelSource source_of(const RepackConfig& config);

namespace generic {

// The kernel that writes the table of groups along K, with their spans but no tensor maps.
struct KTableConfig {
    bool operator==(const KTableConfig&) const = default;
};

jit::KernelSource source_of(const KTableConfig& config);

// Copies an operand into aligned K-major rows in the workspace.
struct RepackStep {
    RepackConfig config;
    cuda::LaunchShape launch;
    std::size_t workspace_offset = 0;
    std::int64_t row_bytes = 0;
    int matrices = 1;
};

// The steps are launched in this order.
struct Preparation {
    std::optional<cuda::LaunchShape> k_table;  // writes its table at the start of the workspace
    std::optional<RepackStep> repack_a;
    std::optional<RepackStep> repack_b;
    std::size_t workspace_bytes = 0;
};

Preparation preparation_for(const launch::Request& request, const Gpu& gpu);

// Lists the launches of a backend's own plan, which becomes the details. `k_table` is that backend's kernel for it.
template <typename GemmPlan, typename KTable>
launch::Plan plan_of(const GemmPlan& gemm, const KTable& k_table) {
    const Preparation& steps = gemm.preparation;
    launch::Plan plan{.workspace_bytes = steps.workspace_bytes, .details = gemm};
    if (steps.k_table) {
        plan.launches.emplace_back(k_table, *steps.k_table);
    }
    if (steps.repack_a) {
        plan.launches.emplace_back(steps.repack_a->config, steps.repack_a->launch, "copies a into aligned rows");
    }
    if (steps.repack_b) {
        plan.launches.emplace_back(steps.repack_b->config, steps.repack_b->launch, "copies b into aligned rows");
    }
    plan.launches.emplace_back(gemm.config, gemm.launch);
    return plan;
}

// The values of a or b where the GEMM kernel reads them: in the caller's memory, or repacked in the workspace.
struct Input {
    Matrix values;
    int matrices = 1;
    int rows = 0;
    int columns = 0;  // FP4 counts bytes
    bool transposed = false;
    KOperand groups{};  // where each group along K lies; its tensor map is left to the backend
};

struct Inputs {
    Input a;  // neither is set if k is 0
    Input b;
    KTableParams* k_table = nullptr;  // in the binding, for a backend to add tensor maps to
};

// Adds the parameters of the preparation's launches to the binding.
Inputs bind(const Preparation& preparation, const launch::Request& request, bool pdl_trigger,
            const GemmProblem& problem, launch::Binding& binding);

}  // namespace generic
}  // namespace gemmsmith
