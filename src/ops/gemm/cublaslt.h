// The calls that hand their product to cuBLASLt. Tensors on the CPU go to the CPU backend.
#pragma once

#include <optional>

#include "core/call_context.h"
#include "core/problems/gemm.h"
#include "core/tensor.h"
#include "ops/gemm/calls.h"

namespace gemmsmith::ops {

// Takes Grouping::kNone and kBatch, with alpha and beta, but no scales (not for FP8 either), bias or gaps.
// Throws Error, before any write, for an operand that is contiguous in neither dimension, and for what cuBLASLt
// rejects.
void run_in_cublaslt(const GemmProblem& problem, const CallContext& context);

struct CublasLtCall {
    const char* name;
    Suffix suffix;
};

inline constexpr CublasLtCall kCublasLtGemmNt{"cublaslt_gemm_nt", Suffix::kNT};
inline constexpr CublasLtCall kCublasLtGemmNn{"cublaslt_gemm_nn", Suffix::kNN};
inline constexpr CublasLtCall kCublasLtGemmTn{"cublaslt_gemm_tn", Suffix::kTN};
inline constexpr CublasLtCall kCublasLtGemmTt{"cublaslt_gemm_tt", Suffix::kTT};

struct CublasLtArguments {
    Tensor a;
    Tensor b;
    Tensor d;
    std::optional<Tensor> c;
};

void cublaslt_gemm(const CublasLtCall& call, const CublasLtArguments& arguments, const CallContext& context);

}  // namespace gemmsmith::ops
