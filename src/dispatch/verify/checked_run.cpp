#include "dispatch/verify/checked_run.h"

#include <vector>

#include "dispatch/verify/host_copy.h"
#include "dispatch/verify/layout_check.h"
#include "dispatch/verify/result_check.h"
#include "launch/tuning.h"

namespace gemmsmith::ops {

void run_checked(const GemmProblem& problem, const CallContext& context, std::span<const std::int64_t> ks_cpu,
                 CheckLevel level, const Backend& backend) {
    const Reader reader(problem.call, problem.device, context.stream);
    if (!reader.can_read() || engine::thread_tuning().lists) {  // a call that only lists its plans writes nothing
        backend(problem, context);
        return;
    }

    GemmProblem readable = problem;
    std::vector<std::int32_t> layout;
    if (groups_rows(problem.groups.kind) || groups_k(problem.groups.kind)) {
        layout.resize(problem.groups.kind == Grouping::kRowIndices ? problem.m : problem.groups.count);
        reader.read(layout.data(), problem.groups.layout, layout.size() * sizeof(std::int32_t));
        readable.groups.layout = layout.data();
        require_valid_layout(readable, ks_cpu);
    }

    // Worked out first, since the backend may overwrite c.
    const std::vector<ExpectedRow> rows =
        level == CheckLevel::kResults ? expected_rows(readable, reader) : std::vector<ExpectedRow>{};
    backend(problem, context);
    for (const ExpectedRow& row : rows) {
        require_row_matches(problem, row, reader);
    }
}

}  // namespace gemmsmith::ops
