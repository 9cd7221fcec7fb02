// GEMMSMITH_CHECK=1 for grouped GEMMs.
#include "core/error.h"
#include "dispatch/verify/checked_run.h"

namespace gemmsmith::dispatch {
namespace {

template <typename... Parts>
[[noreturn]] void refuse_entry(const GemmProblem& problem, std::int64_t index, const Parts&... reason) {
    const char* name = problem.groups.kind == Grouping::kMasked ? "masked_m" : "grouped_layout";
    refuse(problem.call, name, "[", index, "] is ", problem.groups.layout[index], ", but ", reason...);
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
    const Groups& groups = problem.groups;
    if (groups_k(groups.kind)) {
        require_valid_groups_along_k(problem, ks_cpu);
        return;
    }
    for (std::int64_t index = 0; index < (groups.kind == Grouping::kRowIndices ? problem.m : groups.count); ++index) {
        const int entry = groups.layout[index];
        if (groups.kind == Grouping::kRowEnds) {
            checked_length_to_end(problem, index, "M", problem.m);
        } else if (groups.kind == Grouping::kRowIndices && (entry < -1 || entry >= groups.count)) {
            refuse_entry(problem, index, "must be a group from 0 to ", groups.count - 1, ", or -1 for padding.");
        } else if (groups.kind == Grouping::kMasked && (entry < 0 || entry > problem.m)) {
            refuse_entry(problem, index, "must be from 0 to ", problem.m, ", the rows that a group has room for.");
        }
    }
}

}  // namespace gemmsmith::dispatch
