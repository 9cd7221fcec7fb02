// The GEMM before a hyper-connection's normalisation, which also sums the squares of each row of a.
#pragma once

#include <cstdint>
#include <optional>

#include "core/call_context.h"
#include "core/tensor.h"

namespace gemmsmith::ops {

inline constexpr const char* kPrenormName = "tf32_hc_prenorm_gemm";

struct PrenormArguments {
    Tensor a;
    Tensor b;
    Tensor d;
    Tensor sqr_sum;
    std::optional<std::int64_t> num_splits;  // with it, both outputs have a leading dimension
};

// Checks the arguments, then runs on their device. Bad arguments throw Error before any write.
void tf32_hc_prenorm_gemm(const PrenormArguments& arguments, const CallContext& context);

}  // namespace gemmsmith::ops
