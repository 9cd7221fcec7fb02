// The sources and parameters of the launches that backends/generic/preparation.h plans: the K table and the repacks.
#pragma once

#include "backends/generic/preparation.h"

namespace gemmsmith {

jit::KernelSource source_of(const RepackConfig& config);

namespace generic {

// The kernel that writes the table of groups along K, with their spans alone.
struct KTableConfig {
    bool operator==(const KTableConfig&) const = default;
};

jit::KernelSource source_of(const KTableConfig& config);

// The values of a or b where the GEMM kernel reads them: in the caller's memory, or repacked in the workspace.
struct Input {
    Matrix values;
    int matrices = 1;
    int rows = 0;
    int columns = 0;  // FP4 counts bytes
    bool transposed = false;
    KOperand groups{};  // where each group along K lies, but for the tensor map
};

struct Inputs {
    Input a;  // neither is set if k is 0
    Input b;
    KTableParams* k_table = nullptr;  // in the binding, for a backend to add tensor maps to
};

// Adds the parameters of the preparation's launches to the binding.
Inputs bind(const Preparation& preparation, const launch::Request& request, bool pdl_trigger,
            const GemmProblem& problem, launch::Binding& binding);

}  // namespace generic
}  // namespace gemmsmith
