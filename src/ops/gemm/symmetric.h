// GEMMs whose result or first operand is symmetric, for one matrix or a batch.
#pragma once

#include <optional>

#include "core/call_context.h"
#include "core/tensor.h"

namespace gemmsmith::ops {

inline constexpr const char* kBatchedSyrk = "batched_syrk";
inline constexpr const char* kBatchedSymm = "batched_symm";

// The output of either call, and the terms of its epilogue.
struct ScaledOutput {
    Tensor d;
    std::optional<Tensor> c;
    double alpha = 1;
    double beta = 1;
};

// Each checks the arguments, then runs the GEMM on their device. Bad arguments throw Error before any write.

// d = beta * c + alpha * a * transpose(a)
void batched_syrk(const Tensor& a, const ScaledOutput& output, const CallContext& context);
// d = beta * c + alpha * a * b, where a is promised to be symmetric.
void batched_symm(const Tensor& a, const Tensor& b, const ScaledOutput& output, const CallContext& context);

}  // namespace gemmsmith::ops
