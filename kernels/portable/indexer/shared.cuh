// A portable indexer CTA's shared memory, and the form that queries and keys take in the tensor cores.
#pragma once

#include "kernels/common/ue8m0.h"
#include "kernels/portable/indexer/config.h"
#include "kernels/ptx/convert.cuh"
#include "kernels/ptx/mma.cuh"

namespace gemmsmith::portable::indexer {

extern __shared__ __align__(1024) u8 indexer_memory[];

template <typename T>
DEVICE_INLINE T* shared_at(int offset) {
    return reinterpret_cast<T*>(indexer_memory + offset);
}

DEVICE_INLINE IndexerLayout::Control& control_of(const IndexerParams& params) {
    return *shared_at<IndexerLayout::Control>(params.layout.control);
}

// The MX scale of 16 bytes, as a pair of equal BF16 values. A vector of padding gets 0, whatever its byte holds.
template <const IndexerConfig& config>
DEVICE_INLINE u32 scale_pair(u32 scales, int vector, int head_bytes) {
    const int block = config.is_fp4() ? vector : vector / 2;
    return 16 * vector < head_bytes ? ptx::permute_bytes(unpacked_scale(scales, block), 0, 0x3232) : 0;
}

// Converts a word of FP4 or FP8 values exactly to the mma's operand type, and returns word kPart of the result. It
// permutes the elements, which leaves the dot products as they are, since queries and keys are permuted alike.
template <const IndexerConfig& config, int kPart>
DEVICE_INLINE u32 operand_word(u32 word, u32 scale) {
    if constexpr (config.is_fp4()) {
        // One multiplication puts a copy of a code under the sign bit, and another around the last bit of the exponent.
        // The value is then 2^126 times too small, 0.5 included.
        constexpr int kShift = 4 * (kPart % 2);
        constexpr u32 kTwoToThe126 = 0x7e807e80;
        const u32 codes = word >> 8 * (kPart / 2) & 0x000f000f << kShift;
        const u32 small = codes * (0x1040 >> kShift) & 0x81c081c0;
        return ptx::multiply_bf16_pairs(ptx::multiply_bf16_pairs(small, kTwoToThe126), scale);
    } else if constexpr (config.is_mx()) {
        // With its fields moved into place a value is 2^120 times too small, subnormals included. NaN reads as 480.
        constexpr u32 kTwoToThe120 = 0x7b807b80;
        const u32 small = ptx::permute_bytes(word, 0, kPart == 0 ? 0x9180 : 0xb3a2) << 4 & 0x87f087f0;
        return ptx::multiply_bf16_pairs(ptx::multiply_bf16_pairs(small, kTwoToThe120), scale);
    } else if constexpr (config.operands == DType::kFP16) {
        return ptx::widen_fp8<DType::kE4M3, kPart>(word);
    } else {
        return word;
    }
}

}  // namespace gemmsmith::portable::indexer
