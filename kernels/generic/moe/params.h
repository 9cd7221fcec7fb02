// The steps of an expert layer around its two products, as every backend takes them.
//
// A *slot* is one of a token's choices. Each slot that names a local expert gets a *row*, and an expert's rows are
// neighbours, with no padding. Their order within an expert is arbitrary, since no row's result depends on its place.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/dtype.h"
#include "kernels/common/integers.h"

namespace gemmsmith {

constexpr int kMaxExperts = 8192;   // whose counters fit in a block's shared memory
constexpr int kInterleavedRun = 8;  // gate rows that alternate with as many up rows

constexpr int kRouteThreads = 1024;
constexpr int kMoeThreads = 256;
constexpr int kLaneColumns = 16;
constexpr int kWarpColumns = 32 * kLaneColumns;  // a warp takes this much of a row at a time

// Strides count bytes.
struct MatrixView {
    u8* data = nullptr;  // null when absent
    i64 row_stride = 0;
    i64 column_stride = 0;
    DType type = DType::kFP32;
    bool has_vectors = false;  // rows are contiguous, and start at multiples of 16 bytes

    [[nodiscard]] constexpr u8* at(i64 row, i64 column) const {
        return data + row * row_stride + column * column_stride;
    }
};

// What a product takes as its a: BF16, or E4M3 with a scale for each `block` columns.
// In scratch, rows are padded to whole kLaneColumns and scales are FP32. A caller's scales may be packed.
struct Activations {
    MatrixView values;
    MatrixView scales;
    int columns = 0;
    int block = kScaleBlock;
    bool ue8m0 = false;  // new scales are rounded up to powers of two

    [[nodiscard]] constexpr bool is_quantised() const { return values.type == DType::kE4M3; }
};

struct Routing {
    MatrixView indices;     // [tokens, top_k]
    MatrixView weights;     // [tokens, top_k]
    MatrixView expert_map;  // absent, or one row of `numbers`
    MatrixView counts;      // absent, or one row of `experts`, which is added to
    int tokens = 0;
    int top_k = 0;
    int experts = 0;
    int numbers = 0;  // that a slot may hold

    int* ends = nullptr;           // of each expert's rows
    int* places = nullptr;         // of each slot among those of its expert
    int* slot_rows = nullptr;      // -1 for a slot that has none
    float* row_weights = nullptr;  // of each row's slot

    [[nodiscard]] constexpr int slots() const { return tokens * top_k; }
    [[nodiscard]] constexpr bool is_known(i64 number) const { return number >= 0 && number < numbers; }
    [[nodiscard]] constexpr bool is_local(i64 expert) const { return expert >= 0 && expert < experts; }
};

// Fills in the routing, and copies each token to its rows, quantising it if they are FP8 and it is not.
struct Gather {
    Routing routing;
    Activations tokens;
    Activations rows;
};

// h = silu(min(gate, clamp)) * min(max(up, -clamp), clamp) * weight, from BF16 gate and up, in FP32.
struct Gating {
    Activations h;
    const float* row_weights = nullptr;
    float clamp = 0;  // infinite for none
    bool interleaved = false;
};

// Gating as a step of its own, after the first product.
struct Activation {
    Gating gating;
    MatrixView gate;
    MatrixView up;
    const int* rows = nullptr;  // how many there are
    int most_rows = 0;

    // Where gate and up have the values for a column of h.
    [[nodiscard]] constexpr int source_column(int column) const {
        return gating.interleaved ? column + column / kInterleavedRun * kInterleavedRun : column;
    }
};

// Adds up each token's rows in FP32, in the order of its slots. A number that names no row adds nothing.
struct Combination {
    MatrixView source;     // [rows, columns], BF16 or FP32
    MatrixView slot_rows;  // [tokens, top_k], int32
    MatrixView target;     // [tokens, columns], BF16 or FP32
    int tokens = 0;
    int top_k = 0;
    int rows = 0;
    int columns = 0;
};

// Gives each row of interleaved weights a scale of its own, from blocks of kScaleRows in the original order.
struct ScaleSpreading {
    MatrixView source;  // of the first expert, in words
    i64 expert_stride = 0;
    u32* target = nullptr;  // [experts, columns, rows]
    int experts = 0;
    int rows = 0;
    int columns = 0;

    // A line is one column of one expert's scales.
    [[nodiscard]] constexpr int lines() const { return experts * columns; }

    [[nodiscard]] constexpr const u8* source_line(int line) const {
        return source.at(0, line % columns) + line / columns * expert_stride;
    }

    [[nodiscard]] constexpr i64 source_offset(int row) const {
        const int run = row / kInterleavedRun;
        const int original = run % 2 * (rows / 2) + run / 2 * kInterleavedRun + row % kInterleavedRun;
        return original / kScaleRows * source.row_stride;
    }
};

template <typename Step>
struct MoeParams {
    Step step;
    bool pdl_trigger;
};

}  // namespace gemmsmith
