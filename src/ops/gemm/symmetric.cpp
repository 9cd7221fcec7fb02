#include "ops/gemm/symmetric.h"

#include <utility>

#include "dispatch/run.h"
#include "ops/gemm/describe.h"

namespace gemmsmith::ops {
namespace {

// The first operand decides whether the call is for a batch. `single` and `batch` name its dimensions either way.
void require_leading_operand(const Argument& a, const char* single, const char* batch) {
    const bool is_single = a.rank() <= 2;
    a.require_rank(is_single ? 2 : 3, is_single ? single : batch);
    a.require_dtype(kFloatTypes);
    if (a.groups() > kMaxGroups) {
        refuse(a.call(), "a has shape ", a.shape(), ", but the largest batch is ", kMaxGroups,
               ". Split the call into smaller ones.");
    }
}

void require_like(const Argument& other, const Argument& a, const char* single, const char* batch) {
    other.require_rank(a.rank(), a.rank() == 2 ? single : batch);
    other.require_device_of(a);
}

// The operands have been checked against each other. Empty when d has no elements.
std::optional<GemmProblem> checked_problem(const GemmTensors& tensors, const ScaledOutput& output, Grouping kind) {
    const auto& [a, b, d, scaled] = tensors;
    d.require_dtype(kFloatTypes);
    d.require_shape(d.shape_for(a.groups(), a.rows(), b.rows()), b);
    require_output_within_limit(d);
    const float beta = checked_factor(d.call(), "beta", output.beta);
    std::optional<GemmProblem> problem = describe_gemm(tensors, {.c = output.c, .alpha = output.alpha});
    if (!problem) {
        return problem;
    }
    if (beta == 0) {
        problem->epilogue.c = {};  // so that a NaN in it has no effect
    } else if (output.c) {
        problem->epilogue.beta = beta;
    }
    problem->groups = {.kind = kind, .count = a.groups()};
    return problem;
}

}  // namespace

void batched_syrk(const Tensor& a, const ScaledOutput& output, const CallContext& context) {
    const Argument factor(kBatchedSyrk, "a", a);
    const Argument d(kBatchedSyrk, "d", output.d);
    require_leading_operand(factor, "[M, K]", "[batch, M, K]");
    require_like(d, factor, "[M, M]", "[batch, M, M]");
    if (const auto problem = checked_problem({factor, factor, d}, output, Grouping::kSymmetric)) {
        dispatch::run(*problem, context);
    }
}

void batched_symm(const Tensor& a, const Tensor& b, const ScaledOutput& output, const CallContext& context) {
    const Argument left(kBatchedSymm, "a", a);
    const Argument right(kBatchedSymm, "b", b, true);
    const Argument d(kBatchedSymm, "d", output.d);
    require_leading_operand(left, "[M, M]", "[batch, M, M]");
    require_like(right, left, "[M, K]", "[batch, M, K]");
    require_like(d, left, "[M, K]", "[batch, M, K]");
    right.require_dtype({a.dtype}, "Convert b to a's dtype.");
    if (left.rows() != left.columns()) {
        refuse(kBatchedSymm, "a has shape ", left.shape(), ", but must be square. Pass the whole symmetric matrix.");
    }
    if (const Shape needed = right.shape_for(left.groups(), right.rows(), left.rows()); !right.has_shape(needed)) {
        refuse(kBatchedSymm, "b has shape ", right.shape(), ", but a is ", left.shape(), ", which needs ", needed,
               ". Pass a b with a's batch and M.");
    }
    auto problem = checked_problem({left, right, d}, output, a.rank == 2 ? Grouping::kNone : Grouping::kBatch);
    if (!problem) {
        return;
    }
    if (Matrix& values = problem->a.values; values.row_stride == 1) {
        std::swap(values.row_stride, values.column_stride);  // it equals its transpose, which is contiguous along K
    }
    dispatch::run(*problem, context);
}

}  // namespace gemmsmith::ops
