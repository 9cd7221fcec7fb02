// A GEMM with few rows can quantise its own a, which saves a launch (see Prologue in src/core/problems/gemm.h).
#pragma once

#include "kernels/common/matrix_view.h"

namespace gemmsmith {

// The part of a prologue that selects a kernel.
enum class PrologueKind : unsigned char {
    kNone,
    kQuantizeBF16,
    kQuantizeFP16,
    kGate,  // applies a GateFunction to BF16 gate and up, and quantises the result
};

constexpr int kPrologueLaneElements = 16;  // K must be a multiple of this
constexpr int kMostSlotsOfToken = 32;      // a lane for each

// A router's choices, as the caller holds them. A *slot* is one token's choice of one expert, and slot s belongs to
// token s / top_k. A slot whose index is out of range, before or after the map, names no expert.
struct Slots {
    TypedView indices;     // [tokens, top_k], int32 or int64
    TypedView weights;     // [tokens, top_k]
    TypedView expert_map;  // absent, or one row of `numbers`: the local expert of each
    int top_k = 0;
    int numbers = 0;  // a valid entry of `indices` is below this
};

}  // namespace gemmsmith
