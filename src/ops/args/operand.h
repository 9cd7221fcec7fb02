// Checks a GEMM operand's values and scales, and works out its OperandFormat. The rule for the scales' shape is here.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "kernels/common/ue8m0.h"
#include "ops/args/argument.h"

namespace gemmsmith::ops {

// The last three hold two FP4 values in a byte.
inline constexpr auto kQuantizedTypes = {DType::kE4M3, DType::kE5M2, DType::kInt8, DType::kUInt8, DType::kE2M1};
// FP32, UE8M0 packed into words, and UE8M0 bytes under both their names.
inline constexpr auto kScaleTypes = {DType::kFP32, DType::kInt32, DType::kUInt8, DType::kUE8M0};

// Whether a weight's data comes from pack_weight, which puts eight FP4 values in an int32.
inline bool is_prepacked(const Argument& weight) {
    return weight.dtype() == DType::kInt32;
}

inline bool holds_fp4(const Argument& values) {
    return values.dtype() == DType::kInt8 || values.dtype() == DType::kUInt8 || values.dtype() == DType::kE2M1 ||
           is_prepacked(values);
}

// How many values an element of the data holds.
inline int values_per_element(const Argument& values) {
    return holds_fp4(values) ? 2 * bytes_of(values.dtype()) : 1;
}

// The dtypes to require of a weight. A message that lists them leaves out that of pack_weight, which no user chooses.
inline std::initializer_list<DType> types_of_weight(const Argument& weight, std::initializer_list<DType> plain) {
    static constexpr auto kPrepackedType = {DType::kInt32};
    return is_prepacked(weight) ? kPrepackedType : plain;
}

// Whether scales are UE8M0, one to a byte.
inline bool holds_bytes(const Tensor& scales) {
    return scales.dtype == DType::kUInt8 || scales.dtype == DType::kUE8M0;
}

// Whether scales are UE8M0, packed four to an int32.
inline bool holds_words(const Tensor& scales) {
    return scales.dtype == DType::kInt32;
}

inline bool holds_words(const std::optional<Tensor>& scales) {
    return scales && holds_words(*scales);
}

// The elements of an operand that share a scale. Either size may be kWholeExtent.
struct ScaleBlock {
    int rows = 1;
    int k = kScaleBlock;

    bool operator==(const ScaleBlock&) const = default;

    [[nodiscard]] bool spans_an_extent() const { return rows == kWholeExtent || k == kWholeExtent; }
    // The block's rows and K as numbers, for an operand's `values`.
    [[nodiscard]] std::array<std::int64_t, 2> sizes_in(const Argument& values) const {
        return {rows == kWholeExtent ? values.rows() : rows, k == kWholeExtent ? values.columns() : k};
    }

    // The sizes that a scale tensor has, for an operand with `extent` rows or elements of K.
    [[nodiscard]] std::int64_t scale_rows(std::int64_t extent) const {
        return rows == kWholeExtent ? 1 : ceil_div(extent, rows);
    }
    [[nodiscard]] std::int64_t scale_columns(std::int64_t extent, const Tensor& scales) const {
        return k == kWholeExtent ? 1 : ceil_div(extent, holds_words(scales) ? k * kScalesPerWord : k);
    }
};

constexpr ScaleBlock kPerChannel{1, kWholeExtent};
constexpr ScaleBlock kPerTensor{kWholeExtent, kWholeExtent};

// What a call allows an operand's scales to be.
struct ScaleRule {
    // The block that the caller named, or several for the scales' shape to choose from. A shape must fit two of them
    // only where they give each element the same scale; args/packed_block.h deals with the one exception.
    std::span<const ScaleBlock> blocks;
    // For groups along K, where the values' shape does not give them: the operand's rows, and the scales' size along K.
    std::optional<std::array<std::int64_t, 2>> grouped_extents;
    // Called only when no block fits. It returns the advice that ends the message, or "" for the usual one.
    std::function<std::string()> advice;
};

// A layer's weight, with FP4 counted in values. Its pairs must run along K.
Argument paired_along_k(const Argument& weight);

// Checkpoints leave the trailing sizes of 1 out of per-channel and per-tensor scales: [N] or [] for an FP8 weight, and
// [E, N] or [E] for a stack of them. This puts those back, and refuses other shapes of so few dimensions.
std::optional<Tensor> with_full_rank(std::optional<Tensor> scales, const Argument& weight);

// An operand's shape for messages. For FP4 it also gives the sizes in values.
std::string sizes_of(const Argument& values);

// The scales of quantised `values`, with their rank, dtype and device checked.
Argument checked_scales(const Argument& values, const std::optional<Tensor>& given,
                        std::initializer_list<DType> dtypes = kScaleTypes, const char* fix = "Convert it first.");

// The first of the rule's blocks that the shape of checked scales fits.
std::optional<ScaleBlock> fitting_block(const Argument& values, const Argument& scales, const ScaleRule& rule);

// An operand without scales.
Operand checked_operand(const Argument& values, const Outputs& outputs);
// A quantised operand, whose `scales` come from checked_scales().
Operand checked_operand(const Argument& values, const Argument& scales, const ScaleRule& rule, const Outputs& outputs);

}  // namespace gemmsmith::ops
