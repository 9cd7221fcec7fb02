// What a GEMM's prologue computes inside its kernel, worked out on the host for GEMMSMITH_CHECK.
#pragma once

#include <vector>

#include "dispatch/verify/host_copy.h"

namespace gemmsmith::dispatch {

class HostPrologue {
public:
    HostPrologue(const GemmProblem& problem, const Prologue& prologue, const Reader& reader);

    // It has a row for each row of the prologue's source.
    [[nodiscard]] Operand a() { return {values_.view(), scales_.view(), kFp8Rows}; }
    // With slots: the local expert of each, or -1.
    [[nodiscard]] const std::vector<int>& experts() const { return experts_; }

private:
    HostMatrix values_;
    HostMatrix scales_;
    std::vector<int> experts_;
};

}  // namespace gemmsmith::dispatch
