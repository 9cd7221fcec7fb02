// How a GEMM operand is stored: its element type, and which elements share a scale.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/fields.h"

namespace gemmsmith {

enum class ScaleType : unsigned char {
    kNone,
    kFP32,
    kUE8M0,  // powers of two; four neighbours along K are packed into each int32
    kE4M3,   // NVFP4's, which is converted before a GEMM reads it
};

enum class ScaleLayout : unsigned char {
    kPlain,
    kShuffled,   // rows are permuted within each run of 128 (shuffled_row in kernels/common/ue8m0.h)
    kPrepacked,  // of MXFP4, whose values are reordered too (kernels/common/prepacked.h)
};

constexpr int kWholeExtent = 0;  // as a block size: all rows, or all of K, share one scale

// Element [i, k] stands for values[i, k] * scales[i / block_rows, k / block_k].
// Without scales, the last three fields keep their defaults.
struct OperandFormat {
    DType element = DType::kE4M3;
    ScaleType scale = ScaleType::kNone;
    ScaleLayout layout = ScaleLayout::kPlain;
    int block_rows = 1;
    int block_k = kScaleBlock;

    GEMMSMITH_FIELDS(element, scale, layout, block_rows, block_k)
    constexpr bool operator==(const OperandFormat&) const = default;

    [[nodiscard]] constexpr bool is_fp8() const { return gemmsmith::is_fp8(element); }
    [[nodiscard]] constexpr bool is_fp4() const { return element == DType::kE2M1; }
    [[nodiscard]] constexpr bool has_scales() const { return scale != ScaleType::kNone; }
    [[nodiscard]] constexpr bool has_block_scales() const { return has_scales() && block_k != kWholeExtent; }
    [[nodiscard]] constexpr bool has_packed_scales() const { return scale == ScaleType::kUE8M0; }
    [[nodiscard]] constexpr bool has_shuffled_scales() const { return layout == ScaleLayout::kShuffled; }
    [[nodiscard]] constexpr bool is_prepacked() const { return layout == ScaleLayout::kPrepacked; }
    // Each row has its own scale in every block of K.
    [[nodiscard]] constexpr bool has_row_scales() const { return has_block_scales() && block_rows == 1; }
    // Each row has one scale for all of K. Of a weight, that is a scale for each output channel.
    [[nodiscard]] constexpr bool has_channel_scales() const { return block_rows == 1 && block_k == kWholeExtent; }
    // A scale covers 32 elements of K, as in MXFP8 and MXFP4.
    [[nodiscard]] constexpr bool has_mx_blocks() const { return block_k == kMxScaleBlock; }

    // The indices of the scale that belongs to a row, and to an element of K.
    [[nodiscard]] constexpr int scale_row(int row) const { return block_rows == kWholeExtent ? 0 : row / block_rows; }
    [[nodiscard]] constexpr int scale_column(int k) const { return block_k == kWholeExtent ? 0 : k / block_k; }

    [[nodiscard]] constexpr OperandFormat with_element(DType type) const {
        return {type, scale, layout, block_rows, block_k};
    }
    [[nodiscard]] constexpr OperandFormat with_scale(ScaleType type) const {
        return {element, type, layout, block_rows, block_k};
    }
};

// FP8 as DeepSeek-V3 quantises its activations and its weights.
constexpr OperandFormat kFp8Rows{.scale = ScaleType::kFP32};
constexpr OperandFormat kFp8Blocks{.scale = ScaleType::kFP32, .block_rows = kScaleRows};

constexpr OperandFormat kFp8Channels{.scale = ScaleType::kFP32, .block_k = kWholeExtent};
constexpr OperandFormat kMxFp4{.element = DType::kE2M1, .scale = ScaleType::kUE8M0, .block_k = kMxScaleBlock};
constexpr OperandFormat kPrepackedMxFp4{
    .element = DType::kE2M1, .scale = ScaleType::kUE8M0, .layout = ScaleLayout::kPrepacked, .block_k = kMxScaleBlock};

}  // namespace gemmsmith
