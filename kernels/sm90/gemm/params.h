// The one parameter of every GEMM kernel.
#pragma once

#include "kernels/common/column_gaps.h"
#include "kernels/common/schedule/k_groups.h"
#include "kernels/common/schedule/schedule.h"
#include "kernels/common/tensor_map.h"
#include "kernels/sm90/gemm/layout.h"

namespace gemmsmith {

// Strides count bytes.
struct ScaleParams {
    const u8* data;
    i64 row_stride;
    i64 block_stride;
    i64 group_stride;
};

struct OutputParams {
    u8* d;
    const u8* c;     // may be null
    const u8* bias;  // may be null
    i64 d_stride;    // in bytes, like the next four
    i64 d_group_stride;
    i64 c_stride;
    i64 c_group_stride;
    i64 bias_stride;
    float alpha;
    float beta;
    ColumnGaps gaps;
    DType bias_type;
    bool affine;       // there is a bias, or alpha is not 1
    bool accumulates;  // c is d, and the copy engine adds to it
    CachePolicy policy = CachePolicy::kNormal;

    [[nodiscard]] constexpr u8* d_row(int group, int row) const { return d + group * d_group_stride + row * d_stride; }
    [[nodiscard]] constexpr const u8* c_row(int group, int row) const {
        return c + group * c_group_stride + row * c_stride;
    }
};

// An operand's last tile, where it is cut short, and any tile past it that only keeps a pair in step.
struct Edge {
    int first_row = 0x7fffffff;  // of the tiles that load the short box
    int last_tile_row = 0;
    int bytes = 0;  // of the short box; 0 when there is none
};

struct GemmParams {
    TensorMap a;
    TensorMap a_short;  // for a_edge, or with groups of rows for short_box_rows
    TensorMap b;
    TensorMap b_short;  // for b_edge
    TensorMap d;        // wide only: a slab of 128-byte rows, swizzled
    TensorMap d_tail;   // wide only: the tile's last slab if it is narrower, not swizzled
    TensorMap d_rows;   // prefetch_rows rows of a tile
    ScheduleShape schedule;
    const int* group_layout;  // for groups of rows
    const KGroup* k_groups;   // for groups along K, in place of the maps of a and b
    SharedLayout layout;
    ScaleParams a_scales;
    ScaleParams b_scales;
    i64 b_step_stride;  // between the four FP32 scales of a block of FP4, in bytes; 0 if they are one
    int last_steps;     // of 32 along K that exist in the last block of FP4
    OutputParams output;
    int preload_blocks;   // of b, loaded while the previous kernel still runs. It needs the caller's promise
    int prefetch_blocks;  // of b, brought into L2 meanwhile, which is safe without it
    bool
        pdl_trigger_late;  // only once the last load is issued, so that the next kernel prefetches while memory is idle
    bool constant_layout;  // group_layout may be read before the previous kernel has ended
    bool clears_padding_last;  // by the consumers, in place of the spare warp doing it meanwhile
    CachePolicy b_policy = CachePolicy::kNormal;
    Edge a_edge;
    Edge b_edge;
    int term_k;           // of each summed group, rounded up to whole blocks
    u64 term_reciprocal;  // (2^64 - 1) / term_k, which divides by a multiplication
    int prefetch_rows;    // of d for each block of K, or 0
    bool pdl_trigger;     // the next kernel's blocks may start early
    int watchdog_ms;      // 0 for none

    // Which tensor maps have a matrix for each group. Operands in a batch always do.
    [[nodiscard]] constexpr bool a_is_grouped() const { return schedule.grouping == Grouping::kMasked; }
    [[nodiscard]] constexpr bool d_is_grouped() const {
        return a_is_grouped() || groups_k(schedule.grouping) || is_batch(schedule.grouping);
    }
};

}  // namespace gemmsmith
