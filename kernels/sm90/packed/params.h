#pragma once

#include "kernels/common/gating.h"
#include "kernels/common/schedule/first_wave.h"
#include "kernels/sm90/packed/config.h"

namespace gemmsmith::sm90::packed {

// The rows of both maps are slabs, and a box is a tile's slabs for one block of K.
struct WeightParams {
    TensorMap codes;
    TensorMap scales;
    CachePolicy policy;
    int group_step;  // 0 if all groups share one matrix, and else 1
};

// As in Swiglu (src/core/problems/gemm.h).
struct GateParams {
    MatrixView scales;
    const float* row_weights;
    GateFunction function;
    bool ue8m0;
};

struct GemmParams {
    WeightParams b;
    TensorMap a[kMostWidths];  // with a box for each width of the tiling
    MatrixView a_scales;
    int a_scale_columns;  // with blocks of 32, the last block of K may have only two
    bool a_scale_words;   // they are packed UE8M0, and else FP32
    int a_group_step;
    ScheduleShape schedule;
    union {
        const int* group_layout;  // for groups of rows
        FirstWave first_wave;
    };
    SharedLayout layout;
    OutputParams output;
    GateParams gate;
    int prefetch_blocks;    // of b, prefetched into L2 before the PDL wait, which is always safe
    bool constant_weights;  // b may be loaded before that wait
    bool constant_layout;   // and so may group_layout
    bool pdl_trigger;       // whether the next kernel may start early
    int watchdog_ms;        // 0 for none
};

}  // namespace gemmsmith::sm90::packed
