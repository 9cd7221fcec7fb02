// A dense FP8 GEMM whose columns are heads, with a gap left in each head of d.
#pragma once

#include <cstdint>

#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

inline constexpr DenseCall kSkipHeadMid{{"fp8_gemm_nt_skip_head_mid", Inputs::kFP8, Suffix::kNT}};

// The columns of one head of d, as the caller gave them.
struct HeadSplits {
    std::int64_t left = 0;
    std::int64_t mid = 0;
    std::int64_t right = 0;
};

// Checks the arguments, then runs the GEMM on their device. Bad arguments throw Error before any write.
void gemm_skipping_head_mid(const GemmArguments& arguments, const HeadSplits& splits, const CallContext& context);

}  // namespace gemmsmith::ops
