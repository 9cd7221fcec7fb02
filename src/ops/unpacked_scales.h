// Packed UE8M0 scales become FP32 ones in scratch before a product runs, so no backend sees them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/call_context.h"
#include "core/gemm_problem.h"
#include "cuda/scratch.h"

namespace gemmsmith::ops {

inline bool is_packed(const Matrix& scales) {
    return scales.data != nullptr && scales.dtype == DType::kInt32;
}

// Unpacks the scales of either operand or both, with one launch on a GPU, and keeps them until the end of the scope.
class UnpackedScales {
public:
    // `k_group_words` is as for run().
    UnpackedScales(const GemmProblem& packed, const CallContext& context, std::int64_t k_group_words);

    // The same product, with FP32 scales.
    [[nodiscard]] const GemmProblem& problem() const { return problem_; }

private:
    float* allocate(std::int64_t floats, const CallContext& context);

    GemmProblem problem_;
    std::vector<float> on_host_;
    std::optional<cuda::Scratch> on_gpu_;
};

}  // namespace gemmsmith::ops
