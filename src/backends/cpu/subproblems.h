// Splits a grouped GEMM into plain ones. A plain GEMM has one d: it has no groups, or groups that are summed.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problems/gemm.h"

namespace gemmsmith::cpu {

// Some rows of d, and what they are computed from.
struct Subproblem {
    static constexpr int kPadding = -1;

    int group = 0;  // or kPadding, for rows of zeros
    Span rows;      // never empty
    Span k;         // empty for padding

    // For groups along K.
    int first_block = 0;       // of scales that are not packed
    int first_word = 0;        // of packed scales, where each group starts a new word
    bool lacks_words = false;  // the packed scales end before the group does, which makes its result NaN
    int packed_pitch = 0;      // the row stride, if Groups::packed
};

// Reads the layout, which must be in host memory and may hold anything. No two subproblems share an element of d.
std::vector<Subproblem> subproblems_of(const GemmProblem& problem);

// The GEMM whose rows `subproblem.rows` are the subproblem. Its other rows must not be computed.
// This only moves pointers, so the matrices may be on any device.
GemmProblem plain_problem(const GemmProblem& problem, const Subproblem& subproblem);

// The column of a plain problem's values at which its K starts. A group along K may start in the middle of a byte of
// FP4, where no pointer can go.
inline int first_column(const Operand& operand, const Subproblem& subproblem) {
    return operand.format.is_fp4() ? subproblem.k.first : 0;
}

}  // namespace gemmsmith::cpu
