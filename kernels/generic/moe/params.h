// The steps of an MoE layer around its two GEMMs, as the kernels and the CPU backend take them. A dense MLP
// shares GatingStep.
//
// A *slot* is one of a token's choices. Each slot that names a local expert gets a *row*, and an expert's rows are
// adjacent, with no padding. Their order within an expert is arbitrary, since no row's result depends on its place.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/epilogue.h"
#include "kernels/common/gating.h"
#include "kernels/common/matrix_view.h"
#include "kernels/common/ue8m0.h"
#include "kernels/generic/step_params.h"

namespace gemmsmith {

constexpr int kMaxExperts = 8192;  // so that their counters fit in a CTA's shared memory

constexpr int kRouteThreads = 1024;
constexpr int kMoeThreads = 256;
constexpr int kLaneColumns = 16;
constexpr int kWarpColumns = 32 * kLaneColumns;  // a *chunk*: what a warp takes of a row at a time

// The chunk of a Combination, in which a lane takes 16 bytes.
constexpr int combined_columns(DType source) {
    return 32 * 16 / bytes_of(source);
}

// The operand a of one of the GEMMs: BF16, or E4M3 with a scale for each `block` columns.
// In the workspace, rows are padded to whole kLaneColumns. Scales are FP32 or packed words.
struct Activations {
    TypedView values;
    TypedView scales;
    int columns = 0;
    int block = kScaleBlock;
    bool ue8m0 = false;  // new scales are rounded up to powers of two

    [[nodiscard]] constexpr bool is_quantised() const { return values.type == DType::kE4M3; }

    // For packed scales.
    [[nodiscard]] constexpr u8* scale_byte(int row, int index) const {
        return scales.at(row, index / kScalesPerWord) + index % kScalesPerWord;
    }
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
    int* row_tokens = nullptr;     // null, or the token of each row

    [[nodiscard]] constexpr int slots() const { return tokens * top_k; }
    [[nodiscard]] constexpr bool is_known(i64 number) const { return number >= 0 && number < numbers; }
    [[nodiscard]] constexpr bool is_local(i64 expert) const { return expert >= 0 && expert < experts; }
};

// Fills in the routing, and copies each token to its rows, quantising it if they are FP8 and it is not.
// With row_tokens, only a token's scales go to its rows. Its values go once, to the row that has the token's number.
struct Gather {
    Routing routing;
    Activations tokens;
    Activations rows;
};

// The experts' rows, once the routing has sorted them.
struct ExpertRows {
    const int* ends = nullptr;       // where each expert's rows end
    const float* weights = nullptr;  // each row's routing weight
    int experts = 0;

    // For a row before the last end.
    template <typename Lanes>
    [[nodiscard]] constexpr int expert_of(int row) const {
        int first = 0;
        for (int last = experts - 1; first < last;) {
            const int middle = (first + last) / 2;
            const bool is_later = Lanes::load(ends[middle]) <= row;
            first = is_later ? middle + 1 : first;
            last = is_later ? last : middle;
        }
        return first;
    }
};

// h = function(gate + bias, up + bias) * weight, in FP32, when that is not the first GEMM's epilogue.
struct GatingStep {
    TypedView source;  // the first GEMM's result in BF16
    TypedView bias;    // absent, or [experts, the source's columns]: BF16, FP16 or FP32
    Activations h;
    ExpertRows routed;  // without ends, all `most_rows` rows count. Without weights, each is 1
    int most_rows = 0;
    GateFunction function;
    int interleaved_run = 0;  // 1 or kInterleavedRun gate columns alternate with as many of up. 0: all gates come first

    template <typename Lanes>
    [[nodiscard]] constexpr int rows() const {
        return routed.ends == nullptr ? most_rows : smaller(Lanes::load(routed.ends[routed.experts - 1]), most_rows);
    }

    // The source's column that is the gate of a column of h.
    [[nodiscard]] constexpr int gate_column(int column) const {
        return interleaved_run == 0 ? column : column + column / interleaved_run * interleaved_run;
    }

    // From a gate's column to that of its up.
    [[nodiscard]] constexpr int up_offset() const { return interleaved_run == 0 ? h.columns : interleaved_run; }
};

// Adds up each token's rows in FP32, in the order of its slots. A slot whose row is out of range adds nothing.
// With a bias, a slot adds fma(its weight, its expert's bias, its row).
struct Combination {
    TypedView source;     // [rows, columns], BF16 or FP32
    TypedView slot_rows;  // [tokens, top_k], int32
    TypedView target;     // [tokens, columns], BF16 or FP32
    int tokens = 0;
    int top_k = 0;
    int rows = 0;
    int columns = 0;
    TypedView bias;                   // absent, or with a BF16 source [experts, columns]: BF16, FP16 or FP32
    ExpertRows routed;                // read only with a bias
    bool constant_slot_rows = false;  // they are complete before the previous kernel triggers PDL
};

// Where a row of interleaved weights was before: among all gate rows followed by all up rows, `rows` in total.
constexpr int deinterleaved_row(int row, int rows) {
    const int run = row / kInterleavedRun;
    return run % 2 * (rows / 2) + run / 2 * kInterleavedRun + row % kInterleavedRun;
}

// Gives each row of a weight its scales, in the order of the rows. They come from shuffled ones, or for interleaved
// weights from blocks of kScaleRows in the original order.
struct ScaleSpreading {
    MatrixView source;      // 32-bit scales or packed words, with a group for each expert
    u32* target = nullptr;  // [experts, columns, rows]
    int experts = 0;
    int rows = 0;
    int columns = 0;
    bool is_shuffled = false;
    const int* ends = nullptr;  // of the experts' rows. A kernel skips the experts that have none

    // A line is one column of one expert's scales.
    [[nodiscard]] constexpr int lines() const { return experts * columns; }

    [[nodiscard]] constexpr const u8* source_line(int line) const {
        return source.at(line / columns, 0, line % columns);
    }

    [[nodiscard]] constexpr i64 source_offset(int row) const {
        return (is_shuffled ? shuffled_row(row) : deinterleaved_row(row, rows) / kScaleRows) * source.row_stride;
    }
};

}  // namespace gemmsmith
