#pragma once

#include <array>
#include <optional>

#include "core/call_context.h"
#include "core/gemm_problem.h"
#include "core/tensor.h"

namespace gemmsmith::ops {

// The scales' granularities, as the caller gave them: `both`, or `a` with `b`, or none.
struct Recipe {
    std::optional<std::array<std::int64_t, 3>> both;  // (m, n, k)
    std::optional<std::array<std::int64_t, 2>> a;     // (m, k)
    std::optional<std::array<std::int64_t, 2>> b;     // (n, k)
};

struct GemmArguments {
    Tensor a;
    std::optional<Tensor> a_scales;
    Tensor b;
    std::optional<Tensor> b_scales;
    Tensor d;
    std::optional<Tensor> c;
    std::optional<Tensor> bias;
    double alpha = 1;
    Recipe recipe;
    bool constant_weights = false;
};

// Checks the arguments and touches no data. Empty when the output has no elements.
std::optional<GemmProblem> describe_fp8_gemm_nt(const GemmArguments& arguments);

// Checks the arguments, then runs the product on their device. Throws Error before anything is written.
void fp8_gemm_nt(const GemmArguments& arguments, const CallContext& context);

}  // namespace gemmsmith::ops
