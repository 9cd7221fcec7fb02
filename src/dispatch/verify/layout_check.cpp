#include "dispatch/verify/layout_check.h"

#include "core/error.h"

namespace gemmsmith::dispatch {
namespace {

template <typename... Parts>
[[noreturn]] void refuse_entry(const GemmProblem& problem, std::int64_t index, const Parts&... reason) {
    const char* name = problem.groups.kind == Grouping::kMasked ? "masked_m" : "grouped_layout";
    refuse(problem.call, name, "[", index, "] is ", problem.groups.layout[index], ", but ", reason...);
}

void require_valid_indices(const GemmProblem& problem) {
    for (std::int64_t row = 0; row < problem.m; ++row) {
        if (const int group = problem.groups.layout[row]; group < -1 || group >= problem.groups.count) {
            refuse_entry(problem, row, "must be a group from 0 to ", problem.groups.count - 1, ", or -1 for padding.");
        }
    }
}

void require_valid_counts(const GemmProblem& problem) {
    for (std::int64_t group = 0; group < problem.groups.count; ++group) {
        if (const int rows = problem.groups.layout[group]; rows < 0 || rows > problem.m) {
            refuse_entry(problem, group, "must be from 0 to ", problem.m, ", the rows that a group has room for.");
        }
    }
}

// A group's length in a layout of end offsets. The entries before its own have been checked.
std::int64_t checked_length_to_end(const GemmProblem& problem, std::int64_t group, const char* extent_name,
                                   std::int64_t extent) {
    const std::int64_t previous_end = group > 0 ? problem.groups.layout[group - 1] : 0;
    const std::int64_t first = round_up(previous_end, problem.groups.alignment);
    const std::int64_t end = problem.groups.layout[group];
    if (end == previous_end || end == first) {  // the two ways to write an empty group
        return 0;
    }
    if (end < first) {
        refuse_entry(problem, group, "the group starts at ", first, ", which is the previous end, ", previous_end,
                     ", rounded up to the alignment setting, ", problem.groups.alignment,
                     ". No group may end before it starts.");
    }
    if (end > extent) {
        refuse_entry(problem, group, extent_name, " is ", extent, ". No group may end past it.");
    }
    return end - first;
}

// The same in a layout of lengths. The groups before it take `earlier` of K.
std::int64_t checked_length(const GemmProblem& problem, std::int64_t group, std::int64_t earlier) {
    const std::int64_t length = problem.groups.layout[group];
    if (length < 0 || length > problem.k - earlier) {
        refuse_entry(problem, group, "must be from 0 to ", problem.k - earlier, ", since the operands hold a K of ",
                     problem.k, " and the groups before it take ", earlier, ".");
    }
    return length;
}

void require_valid_groups_along_k(const GemmProblem& problem, std::span<const std::int64_t> ks_cpu) {
    const Groups& groups = problem.groups;
    const int block_k = problem.a.format.block_k;
    const bool ends = groups.kind == Grouping::kKEnds;
    std::int64_t earlier = 0;
    std::int64_t blocks = 0;
    for (std::int64_t group = 0; group < groups.count; ++group) {
        const std::int64_t length =
            ends ? checked_length_to_end(problem, group, "K", problem.k) : checked_length(problem, group, earlier);
        earlier += length;
        const std::int64_t host_length = ends ? round_up(length, groups.alignment) : length;
        if (!ks_cpu.empty() && ks_cpu[group] != host_length) {
            refuse_entry(problem, group, "ks_cpu[", group, "] is ", ks_cpu[group], ", not ", host_length,
                         ". Pass the same groups in both, or no ks_cpu.");
        }
        if (!problem.a.format.has_block_scales()) {
            continue;
        }
        if (const std::int64_t needed = blocks + ceil_div(length, block_k);
            length > 0 && needed > groups.scale_blocks) {
            refuse_entry(problem, group, "the groups up to this one then need ", needed,
                         " blocks of scales, and there are ", groups.scale_blocks,
                         ". Start a new block with each group.");
        }
        blocks += ceil_div(round_up(length, groups.scale_alignment), block_k);
    }
}

}  // namespace

void require_valid_layout(const GemmProblem& problem, std::span<const std::int64_t> ks_cpu) {
    if (problem.groups.kind == Grouping::kRowIndices) {
        require_valid_indices(problem);
    } else if (problem.groups.kind == Grouping::kMasked) {
        require_valid_counts(problem);
    } else if (problem.groups.kind == Grouping::kRowEnds) {
        for (std::int64_t group = 0; group < problem.groups.count; ++group) {
            checked_length_to_end(problem, group, "M", problem.m);
        }
    } else {
        require_valid_groups_along_k(problem, ks_cpu);
    }
}

}  // namespace gemmsmith::dispatch
