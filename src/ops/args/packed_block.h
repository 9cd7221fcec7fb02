// With a K of 33 to 128, packed UE8M0 scales are one word a row both for blocks of 128 and for blocks of 32. Their
// shape then cannot show that a call's default block is the wrong one, so these checks look at the bytes.
#pragma once

#include <cstdint>
#include <optional>

#include "core/call_context.h"
#include "ops/args/operand.h"
#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

// For the scales of rows of `k` elements.
inline bool fits_both_blocks(const std::optional<Tensor>& scales, std::int64_t k) {
    return k > kMxScaleBlock && k <= kScaleBlock && holds_words(scales);
}

// The checks below read such scales, which must be addressable. On a GPU that waits for the stream. During a graph
// capture, where nothing can be read, they rely on the warm-up call.

// For a layer's weight, whose format gives it `block` along K. Refuses bytes that a packer writes for the other block.
// `fix` tells the caller how to state the block.
void require_words_show_block(const Argument& weight, const std::optional<Tensor>& scales, int block, const char* fix,
                              const CallContext& context);

// For both operands of a GEMM without a recipe. Either block is usual there, and a scale of 1.0 looks like filler,
// so it refuses any bytes that could be scales of blocks of 32. `k` is the longest run of K that starts a word.
void require_words_show_default(const char* call, const GemmArguments& arguments, std::int64_t k,
                                const CallContext& context);

}  // namespace gemmsmith::ops
