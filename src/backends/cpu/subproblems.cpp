#include "backends/cpu/subproblems.h"

#include <algorithm>
#include <cstddef>
#include <utility>

namespace gemmsmith::cpu {
namespace {

// Appends rows `first` to `end` of a group or of padding, if there are any.
void add_rows(std::vector<Subproblem>& subproblems, const GemmProblem& problem, int group, int first, int end) {
    if (first < end) {
        const int k = group == Subproblem::kPadding ? 0 : static_cast<int>(problem.k);
        subproblems.push_back({.group = group, .rows = {first, end - first}, .k = {0, k}});
    }
}

void add_runs_of_rows(std::vector<Subproblem>& subproblems, const GemmProblem& problem) {
    const auto group_of = [&](int row) {
        const int entry = problem.groups.layout[row];
        return entry >= 0 && entry < problem.groups.count ? entry : Subproblem::kPadding;
    };
    for (int first = 0, end = 0; first < problem.m; first = end) {
        const int group = group_of(first);
        end = first + 1;
        while (end < problem.m && group_of(end) == group) {
            ++end;
        }
        add_rows(subproblems, problem, group, first, end);
    }
}

void add_rows_to_ends(std::vector<Subproblem>& subproblems, const GemmProblem& problem) {
    const auto m = static_cast<int>(problem.m);
    const auto alignment = static_cast<int>(problem.groups.alignment);
    int previous_end = 0;
    int taken = 0;  // after an end that goes backwards, groups may claim rows that earlier ones have
    for (int group = 0; group < problem.groups.count; ++group) {
        const int end = problem.groups.layout[group];
        const Span rows = span_to_end(std::exchange(previous_end, end), end, alignment, m);
        const int gap = std::max(taken, rows.first + rows.length);
        add_rows(subproblems, problem, group, std::max(taken, rows.first), gap);
        taken = std::max(gap, aligned_end(end, alignment, m));
        add_rows(subproblems, problem, Subproblem::kPadding, gap, taken);
    }
}

void add_masked_rows(std::vector<Subproblem>& subproblems, const GemmProblem& problem) {
    for (int group = 0; group < problem.groups.count; ++group) {
        add_rows(subproblems, problem, group, 0, clamp_to(problem.groups.layout[group], static_cast<int>(problem.m)));
    }
}

void add_groups_along_k(std::vector<Subproblem>& subproblems, const GemmProblem& problem) {
    const Groups& groups = problem.groups;
    const auto extent = static_cast<int>(problem.k);
    std::int64_t earlier = 0;
    int previous_end = 0;
    int blocks = 0;
    for (int group = 0; group < groups.count; ++group) {
        const int entry = groups.layout[group];
        const Span k = groups.kind == Grouping::kKLengths
                           ? span_of_length(earlier, entry, extent)
                           : span_to_end(previous_end, entry, static_cast<int>(groups.alignment), extent);
        earlier += clamp_to(entry, extent);
        previous_end = entry;

        Subproblem subproblem{.group = group,
                              .rows = {0, static_cast<int>(problem.m)},
                              .k = k,
                              .first_block = blocks,
                              .packed_pitch = k.length};
        if (problem.a.scales.data != nullptr) {
            subproblem.k.length = clamp_to((groups.scale_blocks - blocks) * problem.a.k_per_scale, k.length);
            const std::int64_t taken =
                blocks_of_group(k.length, static_cast<int>(groups.scale_alignment), extent, problem.a.k_per_scale);
            blocks = clamp_to(blocks + taken, static_cast<int>(groups.scale_blocks));
        }
        subproblems.push_back(subproblem);
    }
}

// `first_row` is 0 unless every row has its own scales.
Operand operand_of(Operand operand, const Subproblem& subproblem, int group, int first_row) {
    operand.values = shifted(operand.values, group, first_row, subproblem.k.first);
    operand.scales = shifted(operand.scales, group, first_row, subproblem.first_block);
    return operand;
}

Matrix packed_values(Matrix values, const Subproblem& subproblem, std::int64_t rows) {
    values.row_stride = subproblem.packed_pitch;
    values.column_stride = 1;
    return shifted(values, 0, 0, subproblem.k.first * rows);
}

}  // namespace

std::vector<Subproblem> subproblems_of(const GemmProblem& problem) {
    std::vector<Subproblem> subproblems;
    switch (problem.groups.kind) {
        case Grouping::kNone:
        case Grouping::kSummed:
            add_rows(subproblems, problem, 0, 0, static_cast<int>(problem.m));
            break;
        case Grouping::kBatch:
        case Grouping::kSymmetric:
            for (int group = 0; group < problem.groups.count; ++group) {
                add_rows(subproblems, problem, group, 0, static_cast<int>(problem.m));
            }
            break;
        case Grouping::kRowIndices:
            add_runs_of_rows(subproblems, problem);
            break;
        case Grouping::kRowEnds:
            add_rows_to_ends(subproblems, problem);
            break;
        case Grouping::kMasked:
            add_masked_rows(subproblems, problem);
            break;
        case Grouping::kKLengths:
        case Grouping::kKEnds:
            add_groups_along_k(subproblems, problem);
            break;
    }
    return subproblems;
}

GemmProblem plain_problem(const GemmProblem& problem, const Subproblem& subproblem) {
    const Grouping kind = problem.groups.kind;
    const int a_group = kind == Grouping::kMasked || is_batch(kind) ? subproblem.group : 0;
    const int b_group = groups_k(kind) ? 0 : subproblem.group;
    const int d_group = groups_k(kind) ? subproblem.group : a_group;
    GemmProblem plain{.call = problem.call,
                      .device = problem.device,
                      .m = subproblem.rows.length,
                      .n = problem.n,
                      .k = subproblem.k.length,
                      .d = shifted(problem.d, d_group, subproblem.rows.first, 0),
                      .c = shifted(problem.c, d_group, subproblem.rows.first, 0),
                      .bias = problem.bias,
                      .alpha = subproblem.group == Subproblem::kPadding ? 1 : problem.alpha,  // padding is never -0
                      .beta = problem.beta,
                      .gaps = problem.gaps,
                      .groups = kind == Grouping::kSummed ? problem.groups : Groups{}};
    if (plain.k == 0) {
        return plain;
    }
    plain.a = operand_of(problem.a, subproblem, a_group, subproblem.rows.first);
    plain.b = operand_of(problem.b, subproblem, b_group, 0);
    if (problem.groups.packed) {
        plain.a.values = packed_values(problem.a.values, subproblem, problem.m);
        plain.b.values = packed_values(problem.b.values, subproblem, problem.n);
    }
    return plain;
}

Matrix shifted(Matrix matrix, std::int64_t group, std::int64_t row, std::int64_t column) {
    if (matrix.data != nullptr) {
        const std::int64_t offset =
            group * matrix.group_stride + row * matrix.row_stride + column * matrix.column_stride;
        matrix.data = static_cast<std::byte*>(matrix.data) + offset * bytes_of(matrix.dtype);
    }
    return matrix;
}

}  // namespace gemmsmith::cpu
