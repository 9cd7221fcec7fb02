// One call of cuBLASLt, in its own terms: d = alpha * op(a) * op(b) + beta * c, with column-major matrices.
#pragma once

#include <cstdint>

#include "core/call_context.h"
#include "cuda/cublaslt_api.h"

namespace gemmsmith::cublaslt {

namespace api = cuda::cublaslt::api;

// A matrix as it is stored. Strides count elements.
struct Layout {
    api::DataType type = api::kFloat32;
    std::int64_t rows = 0;
    std::int64_t columns = 0;
    std::int64_t leading = 0;  // from one column to the next
    std::int64_t batch_stride = 0;

    bool operator==(const Layout&) const = default;
};

// FP32 operands are multiplied as TF32. Accumulation is in FP32, and so is any split-K reduction.
struct Matmul {
    Layout a;
    Layout b;
    Layout c;
    Layout d;
    bool transposes_a = false;
    bool transposes_b = false;
    std::int32_t batches = 1;

    bool operator==(const Matmul&) const = default;
};

struct Values {
    const void* a = nullptr;
    const void* b = nullptr;
    const void* c = nullptr;  // d itself when beta is 0
    void* d = nullptr;
    const void* a_scales = nullptr;  // for E2M1 operands, and only for them
    const void* b_scales = nullptr;
    float alpha = 1;
    float beta = 0;
};

// Queues the GEMM within the SM limit, or returns false if cuBLASLt has no algorithm for it. It needs the device's
// DeviceScope, and works during graph capture. Under launches_nothing() it queues nothing.
[[nodiscard]] bool multiply(const Matmul& matmul, const Values& values, int device, const CallContext& context);

}  // namespace gemmsmith::cublaslt
