// Compares sampled rows of a result with the CPU backend's.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problems/gemm.h"
#include "dispatch/verify/host_copy.h"

namespace gemmsmith::ops {

struct ExpectedRow {
    Matrix place;  // in d
    int group = 0;
    std::int64_t row = 0;
    std::int64_t k = 0;
    std::vector<float> values;
    std::vector<float> term_sizes;  // each value again, with the sign of every term dropped
};

// Computes a few rows of a few groups, the first and the last of each among them, and a few rows of padding.
// Only the problem's layout must be in host memory.
std::vector<ExpectedRow> expected_rows(const GemmProblem& problem, const Reader& reader);

// Throws Error, naming the worst element, if the row differs by more than tensor cores' rounding explains.
void require_row_matches(const GemmProblem& problem, const ExpectedRow& expected, const Reader& reader);

}  // namespace gemmsmith::ops
