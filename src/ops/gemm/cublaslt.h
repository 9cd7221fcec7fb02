// The calls that hand their GEMM to cuBLASLt. Tensors on the CPU go to the CPU backend.
#pragma once

#include <cstdint>
#include <span>

#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

struct CublasLtCall : GemmCall {};

inline constexpr CublasLtCall kCublasLtGemmNt{{"cublaslt_gemm_nt", Inputs::kAny, Suffix::kNT}};
inline constexpr CublasLtCall kCublasLtGemmNn{{"cublaslt_gemm_nn", Inputs::kAny, Suffix::kNN}};
inline constexpr CublasLtCall kCublasLtGemmTn{{"cublaslt_gemm_tn", Inputs::kAny, Suffix::kTN}};
inline constexpr CublasLtCall kCublasLtGemmTt{{"cublaslt_gemm_tt", Inputs::kAny, Suffix::kTT}};

// Of the arguments, these calls take a, b, d and c.
void cublaslt_gemm(const CublasLtCall& call, const GemmArguments& arguments, const CallContext& context);

inline constexpr const char* kNvfp4GemmName = "cublaslt_nvfp4_gemm_nt";

// A caller's tensor of scales, which has more dimensions than a Tensor holds.
struct TiledScales {
    Tensor start;  // of rank 0
    std::span<const std::int64_t> shape;
    std::span<const std::int64_t> strides;  // empty when it is known to be contiguous
};

void cublaslt_nvfp4_gemm_nt(const GemmArguments& arguments, const TiledScales& a_scales, const TiledScales& b_scales,
                            const CallContext& context);

}  // namespace gemmsmith::ops
