// Before a product runs, what its backend does not take as it lies is converted into scratch, with no change of value.
// `Operand` says what is left.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>

#include "core/call_context.h"
#include "core/problems/gemm.h"
#include "dispatch/call_memory.h"

namespace gemmsmith::ops {

// False for the common operands, which a backend always takes: neither FP4, nor with UE8M0 scales.
inline bool may_need_preparing(const Operand& operand) {
    return operand.values.dtype == DType::kE2M1 || operand.scales.dtype != DType::kFP32;
}

// Keeps the scratch until the end of the scope.
class PreparedOperands {
public:
    // `k_group_words` is as for run().
    PreparedOperands(const GemmProblem& given, const CallContext& context, std::int64_t k_group_words);

    // The same product.
    [[nodiscard]] const GemmProblem& problem() const { return problem_; }

private:
    void expand_fp4(Operand& operand, std::int64_t extent);
    void convert_scale_bytes(Operand& operand, std::int64_t extent, bool packs);
    // Of both operands, with one launch on a GPU.
    void unpack_scales(bool keeps_b, std::int64_t k_group_words);

    template <typename Job>
    void move_scales(const Job& job) const;
    std::byte* allocate(std::int64_t bytes, const char* contents);

    GemmProblem problem_;
    CallContext context_;
    std::list<CallMemory> memory_;
};

}  // namespace gemmsmith::ops
