// The GEMMs behind grouped_mm.
#include "core/view_of.h"
#include "dispatch/operations.h"
#include "dispatch/run.h"
#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

void multiply_row_groups(const GemmArguments& arguments, const Tensor& ends, const CallContext& context) {
    constexpr ContiguousCall kCall{{kGroupedMmName, Inputs::kFP8, Suffix::kNT}};
    std::optional<GemmProblem> problem = describe(kCall, arguments, {.grouped_layout = ends, .use_psum_layout = true});
    if (!problem) {
        return;
    }
    Groups& groups = problem->groups;
    groups.alignment = 1;
    groups.expected_rows = ceil_div(problem->m, groups.count);
    dispatch::run(*problem, context);
    const TailClearing clearing{.target = view_of(problem->d),
                                .end = groups.layout + groups.count - 1,
                                .rows = static_cast<int>(problem->m),
                                .row_bytes = problem->n * bytes_of(problem->d.dtype)};
    dispatch::run_step(kGroupedMmName, problem->device, clearing, context);
}

void multiply_padded_groups(const GemmArguments& arguments, const Tensor& padded_lengths, const CallContext& context) {
    constexpr KGroupedCall kCall{{kGroupedMmName, Inputs::kFP8, Suffix::kTN}};
    if (std::optional<GemmProblem> problem = describe(kCall, arguments, {.grouped_layout = padded_lengths})) {
        problem->groups.lengths_fit_16 = true;
        dispatch::run(*problem, context);
    }
}

}  // namespace gemmsmith::ops
