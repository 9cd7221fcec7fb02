// The parameter of kernels/sm90/gemm/widen.cuh.
#pragma once

#include "kernels/common/matrix_view.h"

namespace gemmsmith::sm90 {

struct WidenedOperand {
    MatrixView values;  // E4M3, or FP4 for b
    MatrixView scales;  // words of UE8M0
    u8* target;         // contiguous rows of BF16
    int rows;
};

struct WidenParams {
    static constexpr int kThreads = 512;
    static constexpr int kCtasPerSm = 3;
    static constexpr int kRunElements = 1024;  // of a row, which one warp takes at a time
    static constexpr int kFlags = 512;         // no fewer than there are CTAs

    WidenedOperand a;
    WidenedOperand b;
    int k;      // a multiple of 32
    u8* flags;  // some are set if BF16 cannot hold a value. Each is written by one CTA, so none needs clearing first
    bool pdl_trigger;
};

}  // namespace gemmsmith::sm90
