// From a GEMM entry point's tensors and options to the arguments of ops/gemm/gemm.h.
#pragma once

#include "gemmsmith/gemmsmith.h"
#include "ops/gemm/gemm.h"

namespace gemmsmith::c_api {

// Null for one that the call does not have.
struct GemmTensors {
    const gemmsmith_tensor* a = nullptr;
    const gemmsmith_tensor* a_scales = nullptr;
    const gemmsmith_tensor* b = nullptr;
    const gemmsmith_tensor* b_scales = nullptr;
    const gemmsmith_tensor* d = nullptr;
    const gemmsmith_tensor* layout = nullptr;
};

ops::GemmArguments to_arguments(const ops::GemmCall& call, const GemmTensors& tensors,
                                const gemmsmith_gemm_options& options);

// Each refuses the options of the other families.
void require_no_groups(const ops::DenseCall& call, const gemmsmith_gemm_options& options);
ops::ContiguousGroups to_groups(const ops::ContiguousCall& call, const gemmsmith_tensor* layout,
                                const gemmsmith_gemm_options& options);
ops::MaskedGroups to_groups(const ops::MaskedCall& call, const gemmsmith_tensor* layout,
                            const gemmsmith_gemm_options& options);
ops::KGroups to_groups(const ops::KGroupedCall& call, const gemmsmith_tensor* layout,
                       const gemmsmith_gemm_options& options);

}  // namespace gemmsmith::c_api
