#pragma once

#include <cstdint>
#include <span>

#include "core/call_context.h"
#include "ops/gemm/cublaslt.h"

namespace gemmsmith::ops {

inline constexpr const char* kNvfp4GemmName = "cublaslt_nvfp4_gemm_nt";

// A caller's tensor of scales, which has more dimensions than a Tensor holds.
struct TiledScales {
    Tensor start;  // of rank 0
    std::span<const std::int64_t> shape;
    std::span<const std::int64_t> strides;  // empty when it is known to be contiguous
};

void cublaslt_nvfp4_gemm_nt(const CublasLtArguments& arguments, const TiledScales& a_scales,
                            const TiledScales& b_scales, const CallContext& context);

}  // namespace gemmsmith::ops
