// In a row of 33 to 128 elements, one word of packed scales serves a block of 128 as well as blocks of 32, so its shape
// cannot show that the call's default block is the wrong one. The bytes have to.
#pragma once

#include <cstdint>
#include <optional>

#include "core/call_context.h"
#include "ops/args/gemm_parts.h"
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
void require_words_show_block(const char* call, const char* name, const std::optional<Tensor>& scales, std::int64_t k,
                              int block, const char* fix, const CallContext& context);

// For both operands of a product without a recipe. Either block is usual there, and a scale of 1.0 looks like filler,
// so it refuses any bytes that could be scales of blocks of 32. `k` is the longest run of K that starts a word.
void require_words_show_default(const char* call, const GemmArguments& arguments, std::int64_t k,
                                const CallContext& context);

}  // namespace gemmsmith::ops
