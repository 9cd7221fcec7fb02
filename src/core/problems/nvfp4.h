// A product of NVFP4 operands: E2M1 values, two to a byte, with one unsigned E4M3 scale for each 16 along K.
#pragma once

#include <cstdint>

#include "core/problems/gemm.h"

namespace gemmsmith {

struct Nvfp4Operand {
    static constexpr int kBlock = 16;  // elements that share a scale
    // The scales are padded to whole tiles, which follow each other along K first.
    static constexpr int kTileRows = 128;
    static constexpr int kTileBlocks = 4;

    const std::uint8_t* values = nullptr;  // contiguous [rows, k / 2]. The even element is the low nibble
    const std::uint8_t* scales = nullptr;
};

struct Nvfp4Problem {
    GemmProblem product;  // all but its operands. K is a multiple of 32
    Nvfp4Operand a;
    Nvfp4Operand b;
};

}  // namespace gemmsmith
