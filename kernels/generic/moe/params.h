// The steps of an MoE layer around its two GEMMs, as the kernels and the CPU backend take them.
//
// A *slot* is one of a token's choices. Each slot that names a local expert gets a *row*, and an expert's rows are
// adjacent, with no padding. Their order within an expert is arbitrary, since no row's result depends on its place.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/epilogue.h"
#include "kernels/common/matrix_view.h"
#include "kernels/generic/step_params.h"

namespace gemmsmith {

constexpr int kMaxExperts = 8192;  // so that their counters fit in a CTA's shared memory

constexpr int kRouteThreads = 1024;
constexpr int kMoeThreads = 256;
constexpr int kLaneColumns = 16;
constexpr int kWarpColumns = 32 * kLaneColumns;  // a *chunk*: what a warp takes of a row at a time

// The operand a of one of the GEMMs: BF16, or E4M3 with a scale for each `block` columns.
// In the workspace, rows are padded to whole kLaneColumns and scales are FP32. A caller's scales may be packed.
struct Activations {
    TypedView values;
    TypedView scales;
    int columns = 0;
    int block = kScaleBlock;
    bool ue8m0 = false;  // new scales are rounded up to powers of two

    [[nodiscard]] constexpr bool is_quantised() const { return values.type == DType::kE4M3; }
};

struct Routing {
    TypedView indices;     // [tokens, top_k]
    TypedView weights;     // [tokens, top_k]
    TypedView expert_map;  // absent, or one row of `numbers`: the local expert of each
    TypedView counts;      // absent, or one row of `experts`, to which each expert's row count is added
    int tokens = 0;
    int top_k = 0;
    int experts = 0;
    int numbers = 0;  // a valid entry of `indices` is below this

    int* ends = nullptr;           // where each expert's rows end
    int* places = nullptr;         // each slot's position among those of its expert
    int* slot_rows = nullptr;      // each slot's row, or -1
    float* row_weights = nullptr;  // the routing weight of each row's slot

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

// Gating as a step of its own, when it is not fused into the first GEMM's epilogue.
struct SwigluStep {
    Gating gating;
    TypedView gate;
    TypedView up;
    const int* rows = nullptr;  // the row count, which the routing writes
    int most_rows = 0;

    // The column of gate and of up that gives a column of h.
    [[nodiscard]] constexpr int source_column(int column) const {
        return gating.interleaved ? column + column / kInterleavedRun * kInterleavedRun : column;
    }
};

// Adds up each token's rows in FP32, in the order of its slots. A slot whose row is out of range adds nothing.
struct Combination {
    TypedView source;     // [rows, columns], BF16 or FP32
    TypedView slot_rows;  // [tokens, top_k], int32
    TypedView target;     // [tokens, columns], BF16 or FP32
    int tokens = 0;
    int top_k = 0;
    int rows = 0;
    int columns = 0;
};

// Where a row of interleaved weights was before: among all gate rows followed by all up rows, `rows` in total.
constexpr int deinterleaved_row(int row, int rows) {
    const int run = row / kInterleavedRun;
    return run % 2 * (rows / 2) + run / 2 * kInterleavedRun + row % kInterleavedRun;
}

// Gives each row of interleaved weights a scale of its own, from blocks of kScaleRows in the original order.
struct ScaleSpreading {
    MatrixView source;      // 32-bit scales or packed words, with a group for each expert
    u32* target = nullptr;  // [experts, columns, rows]
    int experts = 0;
    int rows = 0;
    int columns = 0;

    // A line is one column of one expert's scales.
    [[nodiscard]] constexpr int lines() const { return experts * columns; }

    [[nodiscard]] constexpr const u8* source_line(int line) const {
        return source.at(line / columns, 0, line % columns);
    }

    [[nodiscard]] constexpr i64 source_offset(int row) const {
        return deinterleaved_row(row, rows) / kScaleRows * source.row_stride;
    }
};

}  // namespace gemmsmith
