#pragma once

#include <string>

#include "kernels/common/dtype.h"

namespace gemmsmith::sm90 {

// A wgmma multiplies 64 rows of its left operand by `width` rows of its right one.
struct MmaShape {
    int width;
    DType left;
    DType right;
    bool left_transposed = false;
    bool right_transposed = false;
};

// The source of `struct Mma`, which issues one wgmma of this shape (see kernels/ptx/wgmma.cuh).
std::string mma_source(const MmaShape& shape);

}  // namespace gemmsmith::sm90
