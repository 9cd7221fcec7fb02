// The one parameter of every Hopper GEMM kernel.
#pragma once

#include "kernels/common/gating.h"
#include "kernels/common/matrix_view.h"
#include "kernels/common/schedule/first_wave.h"
#include "kernels/common/schedule/k_groups.h"
#include "kernels/common/schedule/schedule.h"
#include "kernels/common/tensor_map.h"
#include "kernels/sm90/gemm/layout.h"

namespace gemmsmith::sm90 {

// Describes an operand's last tile if that is partial, and any tile past it that only keeps a cluster's CTAs in step.
// Such tiles are loaded through a tensor map with a shorter box.
struct Edge {
    int first_row = 0x7fffffff;  // tiles from this row on load the short box
    int last_tile_row = 0;
    int bytes = 0;  // of the short box; 0 when there is none
};

// With SwiGLU, a tile of b is one scale block of gate rows and the same block of up rows. They give one block of d.
constexpr int kSwigluTileColumns = 2 * kScaleBlock;

// As in Swiglu (src/core/problems/gemm.h). If interleaved, b's map has a matrix for each run of gate and up rows.
struct SwigluOutput {
    u8* scales;
    i64 scale_row_stride;  // in bytes, like the next
    i64 scale_column_stride;
    const float* row_weights;
    GateFunction function;
    bool interleaved;
    bool ue8m0;

    [[nodiscard]] constexpr u8* scale_at(i64 row, i64 block) const {
        return scales + row * scale_row_stride + block * scale_column_stride;
    }
};

// As in Prologue (src/core/problems/gemm.h).
struct PrologueParams {
    const u8* source;
    i64 row_stride;  // in bytes, like the next
    i64 to_up;       // from a gate to its up
    int k;
    ResidentA resident;
    Divisor divisor;  // by m, or with slots by a slot's blocks of K
    GateFunction gate;
    bool ue8m0;
};

// Row i of the GEMM is row sources[i] of the values. The scales are in the GEMM's order.
struct GatheredRows {
    const u8* values;
    const int* sources;
    u32 row_stride;
};

// See kernels/sm90/gemm/tile_counter.cuh. It may hold anything before a launch.
struct CounterState {
    u64 claimed;  // holds the key once a cluster has begun to clear `counts`
    u64 cleared;  // and this once it has done so
    u64 counts;   // the tiles taken, and in the high word the clusters that have left
};

// For kernels/sm90/gemm/step_scale_loader.cuh.
struct StepScaleFormats {
    bool a_packed;  // a row's four scales in a block of K are one word of UE8M0
    bool b_packed;
    u8 b_row_shift;  // from a row to the row of its scales

    [[nodiscard]] constexpr bool has_packed() const { return a_packed || b_packed; }
};

// See kernels/sm90/gemm/stream_k.cuh. It may hold anything before a launch.
struct StreamKWorkspace {
    u64* flags;  // one for each consumer warp of each cut tile
    u8* sums;    // two for each flag
};

// Members that no kernel uses together are overlaid, since every byte of a parameter adds to the launch's latency.
struct GemmParams {
    union {
        TensorMap a;
        PrologueParams prologue;
        GatheredRows gathered;
    };
    union {
        TensorMap a_short;  // for a_edge, or with groups of rows for short_box_rows
        Slots slots;
    };
    TensorMap b;
    TensorMap b_short;  // for b_edge
    TensorMap d;        // wide only: an epilogue subtile with 128-byte rows, swizzled
    TensorMap d_tail;   // wide only: the tile's last epilogue subtile if it is narrower, not swizzled
    union {
        TensorMap c;       // for kernels/sm90/gemm/residual.cuh
        TensorMap d_rows;  // for prefetching: its box is prefetch_rows rows of a tile
        SwigluOutput swiglu;
        StreamKWorkspace stream_k;
    };
    // What a CTA needs before its first load comes first, in few lines of the constant cache.
    ScheduleShape schedule;
    union {
        const int* group_layout;  // for groups of rows
        FirstWave first_wave;
    };
    SharedLayout layout;
    Edge a_edge;
    Edge b_edge;
    int preload_blocks;        // of b, loaded before the PDL wait; needs constant weights
    int prefetch_blocks;       // of b, prefetched into L2 before the PDL wait, which is always safe
    int lead_blocks;           // the tile loader asks for the next tile when this many blocks of K are left
    bool pdl_trigger;          // whether the next kernel may start early
    bool pdl_trigger_late;     // after the last load, so that the next kernel prefetches while memory is idle
    bool constant_layout;      // group_layout may be read before the PDL wait
    bool clears_padding_last;  // by the consumers at the end, and not by the spare warp meanwhile
    CachePolicy b_policy = CachePolicy::kNormal;
    CounterState* counter;  // null if the tiles are dealt in advance
    MatrixView a_scales;
    MatrixView b_scales;
    i64 b_step_stride;  // between the four FP32 scales of a block of K, in bytes; 0 if they are one
    int last_steps;     // how many steps of 32 elements the last block of K has
    OutputParams output;
    union {
        const KGroup* k_groups;  // for groups along K, in place of the maps of a and b
        const u8* guard;         // the flags of a guarded GEMM
    };
    u64 workspace_key;  // random; a word of the workspace that holds it was written by this launch
    union {
        int term_k;  // K of each summed group, rounded up to whole blocks
        StepScaleFormats step_scales;
    };
    union {
        u64 term_reciprocal;  // (2^64 - 1) / term_k, to divide by multiplying
        i64 a_step_stride;    // as b_step_stride
    };
    int prefetch_rows;  // rows of d to prefetch with each block of K, or 0
    int watchdog_ms;    // 0 for none

    // Which tensor maps have a matrix for each group. Operands in a batch always do.
    [[nodiscard]] constexpr bool a_is_grouped() const { return schedule.grouping == Grouping::kMasked; }
    [[nodiscard]] constexpr bool d_is_grouped() const {
        return a_is_grouped() || groups_k(schedule.grouping) || is_batch(schedule.grouping);
    }
};

}  // namespace gemmsmith::sm90
