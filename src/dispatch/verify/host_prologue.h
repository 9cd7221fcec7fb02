// What a GEMM's prologue computes inside its kernel, worked out on the host for GEMMSMITH_CHECK.
#pragma once

#include <span>
#include <vector>

#include "dispatch/verify/host_copy.h"

namespace gemmsmith::dispatch {

class HostPrologue {
public:
    HostPrologue(const GemmProblem& problem, const Prologue& prologue, const Reader& reader);

    // It has a row for each row of the prologue's source. Its values have a second group: how far a right kernel's code
    // may be from each of the first. That is 0, except where a gate's approximate result may round the other way.
    [[nodiscard]] Operand a() { return {values_.view(), scales_.view(), kFp8Rows}; }
    // With slots: the local expert of each, or -1.
    [[nodiscard]] const std::vector<int>& experts() const { return experts_; }

private:
    void mark_ties(const GateFunction& gate, HostMatrix& source, std::span<const float> weights, int columns);

    HostMatrix values_;
    HostMatrix scales_;
    std::vector<int> experts_;
};

}  // namespace gemmsmith::dispatch
