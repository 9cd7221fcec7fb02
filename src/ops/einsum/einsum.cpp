#include "ops/einsum/einsum.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>

#include "dispatch/operations.h"
#include "dispatch/run.h"
#include "ops/args/packed_block.h"
#include "ops/einsum/axes.h"
#include "ops/gemm/describe.h"

namespace gemmsmith::ops {
namespace {

using Stride = std::int64_t Axis::*;

// The tensor as [groups, rows, columns], with no more groups than a problem may have.
Tensor view_of(Tensor tensor, Stride stride, const Axis& groups, const Axis& rows, const Axis& columns) {
    tensor.rank = 3;
    tensor.shape = {std::min(groups.size, kMaxGroups), rows.size, columns.size};
    tensor.strides = {groups.*stride, rows.*stride, columns.*stride};
    return tensor;
}

// Summed groups have one c and one d between them.
Tensor output_view(const Tensor& tensor, Stride stride, const EinsumAxes& axes) {
    Tensor view = view_of(tensor, stride, axes.groups, axes.rows, axes.columns);
    if (axes.kind == Grouping::kSummed) {
        view.rank = 2;
        view.shape = {axes.rows.size, axes.columns.size};
        view.strides = {axes.rows.*stride, axes.columns.*stride};
    }
    return view;
}

Tensor scales_view(const Tensor& scales, Stride stride, const EinsumAxes& axes, const Axis& rows, ScaleBlock block) {
    Tensor view = view_of(scales, stride, axes.groups, rows, axes.k);
    view.shape[1] = block.scale_rows(rows.size);
    view.shape[2] = block.scale_columns(axes.k.size, scales);
    return view;
}

// The first problem, at step 0 of every loop.
GemmProblem first_problem(const EinsumCall& call, GemmArguments views, const EinsumAxes& axes,
                          const Granularity& granularity) {
    const Axis& rows_of_a = axes.swapped ? axes.columns : axes.rows;
    const Axis& rows_of_b = axes.swapped ? axes.rows : axes.columns;
    views.a = view_of(views.a, &Axis::a, axes.groups, rows_of_a, axes.k);
    views.b = view_of(views.b, &Axis::b, axes.groups, rows_of_b, axes.k);
    views.d = output_view(views.d, &Axis::d, axes);
    if (views.c) {
        views.c = output_view(*views.c, &Axis::c, axes);
    }
    if (views.a_scales && views.b_scales) {
        views.a_scales = scales_view(*views.a_scales, &Axis::a_scales, axes, rows_of_a, granularity.a);
        views.b_scales = scales_view(*views.b_scales, &Axis::b_scales, axes, rows_of_b, granularity.b);
    }
    if (axes.swapped) {
        std::swap(views.a, views.b);
        std::swap(views.a_scales, views.b_scales);
        if (views.a_scales) {
            const auto k_of = [&](ScaleBlock block) { return block.k == kWholeExtent ? axes.k.size : block.k; };
            views.recipe = {.a = {{1, k_of(granularity.b)}}, .b = {{1, k_of(granularity.a)}}};
        }
    }
    GemmProblem problem = *describe_gemm(checked_tensors(call, views, {.a = 3, .b = 3, .d = views.d.rank}), views);
    problem.groups = {.kind = axes.kind, .count = views.a.shape[0]};
    return problem;
}

// `swapped` says that the problem's a is the caller's b, which messages must name.
void require_fit_for_cublaslt(const GemmProblem& problem, const Expression& expression, const GemmArguments& arguments,
                              bool swapped) {
    if (problem.groups.kind == Grouping::kSummed) {
        refuse(problem.call, "use_cublaslt is on, but ", expression,
               " adds up several matrix products, which cuBLASLt cannot do. Turn it off.");
    }
    const auto require_readable = [&](const Argument& given, const Matrix& values, std::int64_t rows) {
        if (problem.k > 0 && !dispatch::cublaslt_can_address(values, rows, problem.k)) {
            refuse(problem.call, given.name(), " has strides ", given.strides(), ", but for ", expression,
                   " cuBLASLt needs matrices that are contiguous along rows or columns. Turn use_cublaslt off.");
        }
    };
    const Argument a(problem.call, "a", arguments.a);
    const Argument b(problem.call, "b", arguments.b);
    require_readable(swapped ? b : a, problem.a.values, problem.m);
    require_readable(swapped ? a : b, problem.b.values, problem.n);
}

void advance(Matrix& matrix, std::int64_t elements) {
    if (matrix.data != nullptr) {
        matrix.data = static_cast<std::byte*>(matrix.data) + elements * bytes_of(matrix.dtype);
    }
}

GemmProblem moved_along(GemmProblem problem, const Axis& axis, std::int64_t steps, bool swapped) {
    Operand& a = swapped ? problem.b : problem.a;
    Operand& b = swapped ? problem.a : problem.b;
    advance(a.values, steps * axis.a);
    advance(a.scales, steps * axis.a_scales);
    advance(b.values, steps * axis.b);
    advance(b.scales, steps * axis.b_scales);
    advance(problem.epilogue.c, steps * axis.c);
    advance(problem.d, steps * axis.d);
    return problem;
}

// Runs `first` at every step of the loops, and in as many parts as its groups need.
void run_all(const GemmProblem& first, const EinsumAxes& axes, std::span<const Axis> loops, bool use_cublaslt,
             const CallContext& context) {
    if (!loops.empty()) {
        for (std::int64_t step = 0; step < loops.front().size; ++step) {
            run_all(moved_along(first, loops.front(), step, axes.swapped), axes, loops.subspan(1), use_cublaslt,
                    context);
        }
        return;
    }
    for (std::int64_t group = 0; group < axes.groups.size; group += kMaxGroups) {
        GemmProblem part = moved_along(first, axes.groups, group, axes.swapped);
        part.groups.count = std::min(kMaxGroups, axes.groups.size - group);
        if (use_cublaslt) {
            dispatch::run_in_cublaslt(part, context);
        } else {
            dispatch::run(part, context);
        }
    }
}

}  // namespace

void einsum(const EinsumCall& call, std::string_view text, const GemmArguments& arguments, bool use_cublaslt,
            const CallContext& context) {
    require_absent(call.name, "use_cublaslt", use_cublaslt && call.inputs == Inputs::kFP8);
    const Expression expression = parse_expression(call.name, text);
    const EinsumFacts facts = check_einsum(call, expression, arguments);
    if (!facts.writes) {
        return;
    }
    const EinsumAxes axes = arrange_axes(call.name, expression, arguments, facts);
    const GemmProblem first = first_problem(call, arguments, axes, facts.granularity);
    if (use_cublaslt) {
        require_fit_for_cublaslt(first, expression, arguments, axes.swapped);
    }
    require_words_show_default(call.name, arguments, first.k, context);
    run_all(first, axes, axes.loops, use_cublaslt, context);
}

}  // namespace gemmsmith::ops
