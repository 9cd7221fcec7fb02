// Any problem as a list of plain ones, which each have one d: without groups, or with groups that are summed.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problems/gemm.h"

namespace gemmsmith::cpu {

// Some rows of d, and what they are computed from.
struct Subproblem {
    static constexpr int kPadding = -1;

    int group = 0;        // or kPadding, for rows of zeros
    Span rows;            // never empty
    Span k;               // empty for padding
    int first_block = 0;  // of the scales
    int packed_pitch = 0;
};

// Reads the layout, which must be in host memory and may hold anything. No two pieces share an element of d.
std::vector<Subproblem> subproblems_of(const GemmProblem& problem);

// Only moves pointers, so the matrices may be on any device.
GemmProblem plain_problem(const GemmProblem& problem, const Subproblem& subproblem);

// The same matrix from another corner. An absent one stays absent.
Matrix shifted(Matrix matrix, std::int64_t group, std::int64_t row, std::int64_t column);

}  // namespace gemmsmith::cpu
