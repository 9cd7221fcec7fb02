// The parameter of a grouped product whose epilogue is SwiGLU. It writes h, and has no d.
#pragma once

#include "kernels/generic/moe/params.h"
#include "kernels/sm90/gemm/params.h"

namespace gemmsmith {

// A tile is one block of gate rows and the same block of up rows, which give one block of h.
constexpr int kSwigluTileColumns = 2 * kScaleBlock;

// With interleaved weights, b's map has a matrix for each run of gate rows and its up rows.
struct SwigluParams : GemmParams {
    Gating gating;
};

}  // namespace gemmsmith
