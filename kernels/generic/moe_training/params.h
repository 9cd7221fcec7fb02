// The steps around the GEMMs of an MoE layer in training, as the kernels and the CPU backend take them.
// kernels/generic/moe/params.h says what slots and rows are.
//
// A weight's gradient sums over an expert's rows, and FP8 wgmma reads only operands that are contiguous along the sum.
// So a matrix with a row for each slot may be needed twice: as it is, and transposed with blocks along the rows.
#pragma once

#include "kernels/generic/moe/params.h"
#include "kernels/generic/quantize/params.h"

namespace gemmsmith {

constexpr int kMostSortChunks = 64;
constexpr int kSlotTileThreads = 256;

// Gives each slot a row. Unlike Gather's, the order is stable, since it decides which rows of a transposed matrix share
// a scale. Slots that name no expert form one more group, after the last expert's.
struct SlotSorting {
    Routing routing;                // with row_tokens, and without places and counts
    int* chunk_counts = nullptr;    // scratch, [kMostSortChunks, groups()]
    int* padded_lengths = nullptr;  // each expert's rows, rounded up to whole tiles
    Span* tiles = nullptr;          // each expert's rows in pieces of kQuantizeTile. Spare entries are empty
    int most_tiles = 0;

    [[nodiscard]] constexpr int groups() const { return routing.experts + 1; }

    // A CTA takes a chunk of adjacent slots, in whole passes of its threads.
    [[nodiscard]] constexpr int chunk_passes() const {
        return larger(ceil_div(ceil_div(routing.slots(), kRouteThreads), kMostSortChunks), 1);
    }
    [[nodiscard]] constexpr int chunks() const {
        return larger(ceil_div(ceil_div(routing.slots(), kRouteThreads), chunk_passes()), 1);
    }

    constexpr void record_expert(int expert, Span rows, int first_tile) const {
        const int count = ceil_div(rows.length, kQuantizeTile);
        routing.ends[expert] = rows.first + rows.length;
        padded_lengths[expert] = count * kQuantizeTile;
        for (int tile = 0; tile < count; ++tile) {
            const int earlier = tile * kQuantizeTile;
            tiles[first_tile + tile] = {rows.first + earlier, smaller(rows.length - earlier, kQuantizeTile)};
        }
    }
};

// Covers the experts' rows of a matrix with tiles of kQuantizeTile x kQuantizeTile.
struct SlotTiling {
    const Span* tiles = nullptr;  // from SlotSorting
    int down = 0;
    int columns = 0;

    [[nodiscard]] constexpr int across() const { return ceil_div(columns, kQuantizeTile); }
};

// A matrix in E4M3, in either form or both. Both are indexed by row and column, like the matrix. In the transposed form
// tile i has the rows from i * kQuantizeTile on, and ends in zeros. Rows without an expert are not written.
struct SlotForms {
    QuantizeTarget plain;       // a scale for each row of a tile
    QuantizeTarget transposed;  // a scale for each column of a tile
};

struct SlotQuantization {
    SlotTiling tiling;
    TypedView source;                  // BF16
    const int* source_rows = nullptr;  // null, or the source's row for each row: its token
    SlotForms target;
    // With source_rows, their inverse: each slot's row, or -1.
    const int* slot_rows = nullptr;
    int tokens = 0;
    int top_k = 0;
};

// From gate, up and dh, the gradient of h before the routing weight w is applied, where h = swiglu(gate, up).
// Its results are rounded to BF16 before they are quantised.
struct SwigluBackward {
    SlotTiling tiling;  // of h
    TypedView gate_up;  // BF16, with the gates first
    TypedView dh;       // BF16
    const float* row_weights = nullptr;
    float clamp = 0;  // infinite for none

    MatrixView weight_terms;    // absent, or FP32 [rows, tiles across]: the sum of dh * h in a tile, for w's gradient
    QuantizeTarget weighted_h;  // absent, or the transposed form of w * h
    // The gradient of gate_up. A block of its rows would span gate and up unless h has whole tiles, so it is then
    // written in BF16, for a SlotQuantization.
    SlotForms gradient;
    TypedView unquantized_gradient;

    static constexpr int kSharedBytes = 3 * kQuantizeTile * kQuantizeTile * 2;  // a tile of each input
};

struct SwigluTerms {
    float h;
    float gate_gradient;
    float up_gradient;
};

// A clamp passes the gradient of a value that is at its limit.
template <bool kClamps>
__attribute__((always_inline)) inline SwigluTerms swiglu_terms(float gate, float up, float h_gradient, float clamp) {
    constexpr float kLog2OfE = 1.44269504F;
    const float g = kClamps ? at_most(gate, clamp) : gate;
    const float u = kClamps ? at_least(at_most(up, clamp), -clamp) : up;
    const float sigmoid = fast_reciprocal(1 + fast_exp2(g * -kLog2OfE));
    const float silu = g * sigmoid;
    const float silu_slope = fmaf(silu, 1 - sigmoid, sigmoid);
    return {.h = silu * u,
            .gate_gradient = kClamps && gate > clamp ? 0 : h_gradient * u * silu_slope,
            .up_gradient = kClamps && fabsf(up) > clamp ? 0 : h_gradient * silu};
}

}  // namespace gemmsmith
