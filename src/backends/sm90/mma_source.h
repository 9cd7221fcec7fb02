#pragma once

#include <string>

#include "kernels/common/dtype.h"

namespace gemmsmith::plan {

struct MmaShape {
    int width;
    DType left;
    DType right;
    bool left_transposed = false;
    bool right_transposed = false;
};

// The struct that kernels/ptx/wgmma.cuh describes.
std::string mma_source(const MmaShape& shape);

const char* ptx_name(DType type);         // "bf16"
std::string enumerator_name(DType type);  // "DType::kBF16"

}  // namespace gemmsmith::plan
