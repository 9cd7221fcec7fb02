// The dense and the M-grouped GEMMs.
#include "ops/gemm/gemm.h"

#include <algorithm>

#include "ops/args/group_layout.h"
#include "ops/gemm/describe.h"

namespace gemmsmith::ops {
namespace {

void require_no_addends(const GemmCall& call, const GemmArguments& arguments) {
    require_absent(call.name, "c", arguments.c.has_value());
    require_absent(call.name, "bias", arguments.bias.has_value());
}

std::int64_t checked_hint(const GemmCall& call, const char* name, std::int64_t rows, const Argument& d) {
    require_not_negative(call.name, name, rows, " Pass the rows that a group usually has.");
    return std::min(rows, d.rows());
}

}  // namespace

std::optional<GemmProblem> describe(const DenseCall& call, const GemmArguments& arguments) {
    return describe_gemm(checked_tensors(call, arguments, {.a = 2, .b = 2, .d = 2}), arguments);
}

std::optional<GemmProblem> describe(const ContiguousCall& call, const GemmArguments& arguments,
                                    const ContiguousGroups& groups) {
    require_no_addends(call, arguments);
    const GemmTensors tensors = checked_tensors(call, arguments, {.a = 2, .b = 3, .d = 2});
    std::optional<GemmProblem> problem = describe_gemm(tensors, arguments);
    const std::int64_t count = tensors.b.groups();
    const Argument layout(call.name, "grouped_layout", groups.grouped_layout);
    if (groups.use_psum_layout) {
        require_layout_fits(layout, "[G] with use_psum_layout", count, tensors.b);
    } else {
        require_layout_fits(layout, "[M] without use_psum_layout", tensors.a.rows(), tensors.a);
    }
    if (groups.expected_m_for_psum_layout && !groups.use_psum_layout) {
        refuse(call.name, "expected_m_for_psum_layout is ", *groups.expected_m_for_psum_layout,
               ", but use_psum_layout is off. Turn it on, or leave the hint out.");
    }
    const std::int64_t expected_rows =
        checked_hint(call, "expected_m_for_psum_layout", groups.expected_m_for_psum_layout.value_or(0), tensors.d);

    if (!problem || (count == 0 && groups.use_psum_layout)) {
        return std::nullopt;
    }
    if (count == 0) {  // every row is padding, and the GEMM has no K
        problem->epilogue.alpha = 1;
        return problem;
    }
    const Grouping kind = groups.use_psum_layout ? Grouping::kRowEnds : Grouping::kRowIndices;
    problem->groups = checked_groups(kind, count, layout, tensors.d);
    problem->groups.expected_rows = expected_rows;
    return problem;
}

std::optional<GemmProblem> describe(const MaskedCall& call, const GemmArguments& arguments,
                                    const MaskedGroups& groups) {
    require_no_addends(call, arguments);
    const GemmTensors tensors = checked_tensors(call, arguments, {.a = 3, .b = 3, .d = 3});
    std::optional<GemmProblem> problem = describe_gemm(tensors, arguments);
    const Argument layout(call.name, "masked_m", groups.masked_m);
    require_layout_fits(layout, "[G]", tensors.a.groups(), tensors.a);
    const std::int64_t expected_rows = checked_hint(call, "expected_m", groups.expected_m, tensors.d);
    if (problem) {
        problem->groups = checked_groups(Grouping::kMasked, tensors.a.groups(), layout, tensors.d);
        problem->groups.expected_rows = expected_rows;
    }
    return problem;
}

void gemm(const DenseCall& call, const GemmArguments& arguments, const CallContext& context) {
    run_described(describe(call, arguments), arguments, context);
}

void gemm(const ContiguousCall& call, const GemmArguments& arguments, const ContiguousGroups& groups,
          const CallContext& context) {
    run_described(describe(call, arguments, groups), arguments, context);
}

void gemm(const MaskedCall& call, const GemmArguments& arguments, const MaskedGroups& groups,
          const CallContext& context) {
    run_described(describe(call, arguments, groups), arguments, context);
}

}  // namespace gemmsmith::ops
