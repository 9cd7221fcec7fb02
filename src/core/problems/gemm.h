// The one description of a GEMM, which every call is turned into and every backend takes:
//
//     d[i, j] = epilogue(sum_k a[i, k] * b[j, k])
//
// It has been checked, so a backend trusts it. Only the values behind `Groups::layout` may be anything.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>

#include "core/tensor.h"
#include "kernels/common/epilogue.h"
#include "kernels/common/format.h"
#include "kernels/common/gating.h"
#include "kernels/common/prologue.h"
#include "kernels/common/schedule/grouping.h"

namespace gemmsmith {

// The largest M, N or K. It leaves room for a tile past the edge in the kernels' 32-bit coordinates.
constexpr std::int64_t kMaxExtent = (std::int64_t{1} << 31) - 4096;
// The most elements of d, over all its groups. It keeps the number of tiles within 32 bits.
constexpr std::int64_t kMaxOutputElements = std::int64_t{1} << 38;
constexpr std::int64_t kMaxGroups = std::int64_t{1} << 16;

// Element [group, row, column] is at data + group * group_stride + row * row_stride + column * column_stride, counted
// in elements. Strides are never negative, and that of a dimension of size 1 means nothing.
struct Matrix {
    void* data = nullptr;  // null when absent
    DType dtype = DType::kFP32;
    std::int64_t row_stride = 0;
    std::int64_t column_stride = 0;
    std::int64_t group_stride = 0;  // only for a matrix that the grouping gives to each group
};

// On a GPU, a and b are both quantised (in any formats) or have one type. FP32 values are rounded to TF32.
// Quantised values have scales, except in cuBLASLt, and are never kSymmetric or kSummed.
//
// The GEMM kernels read FP4 only as a b that is paired along K, with column stride 1, whose address and other strides
// are multiples of 16 bytes, and not in groups along K. They read packed scales only for such a b in blocks of 1 x 32,
// where a word covers 128 of K and its unused bytes mean nothing. A plan converts everything else first,
// except that the sm100 backend reads any packed scales if both operands have them, and sm90 those for blocks of 32.
//
// Only a b can be prepacked. Its values then have the strides of contiguous rows, and a row of its scales is a slab's.
//
// FP32 scales may also span all rows, all of K, or both (kWholeExtent), except in groups along K.
struct Operand {
    Matrix values;            // of format.element
    Matrix scales;            // FP32, or int32 if they are packed
    OperandFormat format;     // block_rows is 1 for a, and 1, 32 or 128 for b; block_k is 32 or 128
    bool pairs_rows = false;  // a byte of FP4 holds two rows, not two columns
};

// Makes a GEMM quantise its own a, to E4M3 in blocks of 1 x 128. The problem's a then has only its format:
//
//     a = quantize(source), or with a gate quantize(gate(source[:, :k], source[:, k:]) * the slot's weight, if any)
struct Prologue {
    Matrix source;  // BF16, FP16 or FP32; with a gate BF16
    std::optional<GateFunction> gate;
    bool alternates = false;  // the even columns are gate, and the odd ones up
    bool ue8m0 = false;       // the scales are rounded up to powers of two

    // kNone for a source that no kernel reads.
    [[nodiscard]] PrologueKind kind() const {
        if (source.dtype == DType::kBF16 && !alternates) {
            return gate ? PrologueKind::kGate : PrologueKind::kQuantizeBF16;
        }
        return source.dtype == DType::kFP16 ? PrologueKind::kQuantizeFP16 : PrologueKind::kNone;
    }
};

// Makes a GEMM the first half of an MLP or an expert. With gate and up rounded to BF16, and all else in FP32:
//
//     d = quantize(function(gate, up) * row_weight)
//
// d is then E4M3 [m, n / 2] in blocks of 1 x 128, and its rows start on 16-byte boundaries.
struct Swiglu {
    Matrix d_scales;                     // FP32
    const float* row_weights = nullptr;  // [m], or null for ones
    GateFunction function;               // one that has an up
    bool interleaved = false;            // see Gate
    bool ue8m0 = false;                  // d's scales are rounded up to powers of two
};

// The terms of the formula in kernels/common/epilogue.h.
struct Epilogue {
    float alpha = 1;
    float beta = 1;   // never 0: c is then absent
    Matrix bias;      // absent, or one row of n; BF16, FP16 or FP32. Not with groups
    Matrix c;         // absent, or d itself, or apart from d; d's dtype, column stride 1. Not with groups of rows
    ColumnGaps gaps;  // only for FP8 without groups, c or bias. With them d is wider than n, but within kMaxExtent
    Activation activation = Activation::kNone;  // not with groups or gaps
    std::optional<Swiglu> swiglu;               // only with kRowEnds or no groups, and with none of the above

    [[nodiscard]] EpilogueConfig config(DType d) const {
        if (swiglu) {
            return {.d = DType::kBF16, .gate = swiglu->interleaved ? Gate::kInterleavedSwiglu : Gate::kSwiglu};
        }
        return {.d = d, .has_gaps = gaps.mid > 0, .activation = activation};
    }
};

// kernels/common/schedule/grouping.h says what each kind means.
struct Groups {
    Grouping kind = Grouping::kNone;
    std::int64_t count = 1;                // positive; for kSummed, count * round_up(k, 64) is within kMaxExtent
    const std::int32_t* layout = nullptr;  // contiguous, on the problem's device; null for groups of one size
    std::int64_t alignment = 1;            // the alignment setting, from 1 to kMaxExtent; a hint for kRowIndices
    std::int64_t expected_rows = 0;        // of a group; only a hint, and 0 for none
    bool constant_layout = false;          // no earlier kernel still writes the layout
    const Slots* slots = nullptr;          // on the host. It takes the layout's place, and needs a prologue
    // With kRowEnds and an alignment of 1: row i takes its values, but not its scales, from this row of a.
    std::optional<const std::int32_t*> row_sources;

    // For groups along K.
    bool packed = false;               // each group is its own row-major matrix, and the values' strides mean nothing
    std::int64_t scale_blocks = 0;     // the scales' size along K; 0 without scales
    std::int64_t scale_alignment = 1;  // see blocks_of_group
    std::int64_t scale_words = 0;      // the size along K of packed scales
    bool lengths_fit_16 = false;       // the caller's host copy of the lengths says that all are multiples of 16
};

struct GemmProblem {
    const char* call = "";  // the public function's name, for messages
    Device device;
    std::int64_t m = 0;  // positive; a group's capacity for kMasked
    std::int64_t n = 0;  // positive
    std::int64_t k = 0;  // may be 0, and then a and b are not examined; over all groups for groups along K
    Operand a;           // [m, k]
    Operand b;           // [n, k]
    Matrix d;            // [m, n], column stride 1
    std::optional<Prologue> prologue;  // without groups, or with slots
    Epilogue epilogue;
    bool constant_weights = false;  // no earlier kernel still writes b or its scales
    Groups groups;

    // Whether it does the work of a small kernel as well. Only some GPU kernels can (dispatch/run.h).
    [[nodiscard]] bool has_fusion() const { return prologue || epilogue.swiglu || groups.row_sources; }
};

// For logs and messages.
inline std::ostream& operator<<(std::ostream& out, const OperandFormat& format) {
    out << (format.is_prepacked() ? "prepacked " : "") << format.element;
    if (format.block_k == kWholeExtent && format.block_rows <= 1) {
        out << (format.has_channel_scales() ? " per row" : " per tensor");
    }
    return out;
}

inline std::ostream& operator<<(std::ostream& out, const EpilogueConfig& epilogue) {
    out << epilogue.d;
    return epilogue.activation == Activation::kNone ? out : out << " with " << name_of(epilogue.activation);
}

}  // namespace gemmsmith
