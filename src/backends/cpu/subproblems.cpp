#include "backends/cpu/subproblems.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/view_of.h"

namespace gemmsmith::cpu {
namespace {

// Appends the rows from `first` up to `end`, which belong to a group or are padding, unless there are none.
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
    int taken = 0;  // rows so far; a malformed layout, whose ends go backwards, must not get any of them twice
    for (int group = 0; group < problem.groups.count; ++group) {
        const int end = problem.groups.layout[group];
        const Span rows = span_to_end(std::exchange(previous_end, end), end, alignment, m);
        const int gap = std::max(taken, rows.first + rows.length);
        add_rows(subproblems, problem, group, std::max(taken, rows.first), gap);
        taken = std::max(gap, aligned_end(end, alignment, m));
        add_rows(subproblems, problem, Subproblem::kPadding, gap, taken);
    }
}

void add_groups_along_k(std::vector<Subproblem>& subproblems, const GemmProblem& problem) {
    const Groups& groups = problem.groups;
    const auto extent = static_cast<int>(problem.k);
    const int block_k = problem.a.format.block_k;
    const bool has_words = blocks_per_element(problem.a.scales) > 1 || blocks_per_element(problem.b.scales) > 1;
    std::int64_t earlier = 0;
    int previous_end = 0;
    int blocks = 0;
    int words = 0;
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
                              .first_word = words,
                              .packed_pitch = k.length};
        if (problem.a.format.has_block_scales()) {  // the group is cut off where the scales end
            subproblem.k.length = clamp_to((groups.scale_blocks - blocks) * block_k, k.length);
            subproblem.lacks_words =
                has_words && words + ceil_div(subproblem.k.length, block_k * kScalesPerWord) > groups.scale_words;
            const std::int64_t taken =
                blocks_of_group(k.length, static_cast<int>(groups.scale_alignment), extent, block_k);
            blocks = clamp_to(blocks + taken, static_cast<int>(groups.scale_blocks));
            words = clamp_to(words + ceil_div(taken, kScalesPerWord), static_cast<int>(groups.scale_words));
        }
        subproblems.push_back(subproblem);
    }
}

// One group's part of a or b, which has `rows` rows.
Operand operand_of(Operand operand, std::int64_t rows, const Groups& groups, int group, const Subproblem& subproblem) {
    if (groups.packed) {
        operand.values.row_stride = subproblem.packed_pitch;
        operand.values.column_stride = 1;
    }
    const std::int64_t first = subproblem.k.first - first_column(operand, subproblem);
    operand.values = shifted(operand.values, group, 0, groups.packed ? first * rows : first);
    const int first_scale = blocks_per_element(operand.scales) > 1 ? subproblem.first_word : subproblem.first_block;
    operand.scales = shifted(operand.scales, group, 0, first_scale);
    return operand;
}

}  // namespace

std::vector<Subproblem> subproblems_of(const GemmProblem& problem) {
    std::vector<Subproblem> subproblems;
    const Grouping kind = problem.groups.kind;
    const auto m = static_cast<int>(problem.m);
    if (kind == Grouping::kRowIndices) {
        add_runs_of_rows(subproblems, problem);
    } else if (kind == Grouping::kRowEnds) {
        add_rows_to_ends(subproblems, problem);
    } else if (groups_k(kind)) {
        add_groups_along_k(subproblems, problem);
    } else {  // one for each d
        for (int group = 0; group < (kind == Grouping::kSummed ? 1 : problem.groups.count); ++group) {
            add_rows(subproblems, problem, group, 0,
                     kind == Grouping::kMasked ? clamp_to(problem.groups.layout[group], m) : m);
        }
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
                      .m = problem.m,
                      .n = problem.n,
                      .k = subproblem.lacks_words ? 0 : subproblem.k.length,
                      .d = shifted(problem.d, d_group, 0, 0),
                      .epilogue = problem.epilogue,
                      .groups = kind == Grouping::kSummed ? problem.groups : Groups{}};
    plain.epilogue.c = shifted(problem.epilogue.c, d_group, 0, 0);
    if (subproblem.group == Subproblem::kPadding) {
        plain.epilogue.alpha = 1;  // so that padding is never -0
    } else if (subproblem.lacks_words) {
        plain.epilogue.alpha = std::numeric_limits<float>::quiet_NaN();
    }
    if (plain.k > 0) {
        plain.a = operand_of(problem.a, problem.m, problem.groups, a_group, subproblem);
        plain.b = operand_of(problem.b, problem.n, problem.groups, b_group, subproblem);
    }
    return plain;
}

}  // namespace gemmsmith::cpu
