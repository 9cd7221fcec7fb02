// The portable GEMM's configuration, shared memory and parameter.
#pragma once

#include "kernels/common/epilogue.h"
#include "kernels/common/format.h"
#include "kernels/common/matrix_view.h"
#include "kernels/common/schedule/k_groups.h"
#include "kernels/common/schedule/schedule.h"

namespace gemmsmith::portable {

// The operands are swapped: b takes the 16-row side of mma.sync, so that few rows of a waste little.
struct PortableTiling {
    int m = 16;
    int n = 16;
    int warps_m = 1;
    int warps_n = 1;
    int slices = 1;  // sliced-K: sets of warps that take turns at the blocks of K, and are reduced at the end
    int max_ctas_per_sm = 1;
    int max_stages = 3;  // each above 2 that a plan leaves unused costs the mainloop a branch

    GEMMSMITH_FIELDS(m, n, warps_m, warps_n, slices, max_ctas_per_sm, max_stages)
    constexpr bool operator==(const PortableTiling&) const = default;

    [[nodiscard]] constexpr int threads() const { return 32 * warps_m * warps_n * slices; }
    [[nodiscard]] constexpr int warp_m() const { return m / warps_m; }
    [[nodiscard]] constexpr int warp_n() const { return n / warps_n; }
};

// Shared memory holds the next tiles and the scheduler's state, and then a ring of stages. The epilogue stages a
// finished tile's accumulators over the ring's later stages, while the next tile's first ones arrive. A stage holds a
// block of K for each slice, and a *span* is the part of a block that shares its scales:
//
//     a [slice][row][128 bytes]    b [slice][row][128 bytes, or 64 of FP4]    scales of a, of b [slice][span][row]
struct PortableConfig {
    PortableTiling tiling;
    OperandFormat a = kFp8Rows;
    OperandFormat b = kFp8Rows;
    EpilogueConfig epilogue;
    bool sums_terms = false;  // for Grouping::kSummed

    GEMMSMITH_FIELDS(tiling, a, b, epilogue, sums_terms)
    constexpr bool operator==(const PortableConfig&) const = default;

    // Drops the distinctions that the kernel reads from its parameters, so that such GEMMs share one kernel. The
    // loader gives every row of a and b an FP32 scale for each span of K, whatever their formats in global memory. But
    // where 128 rows of b share a scale, so do a warp's, which saves it a multiplication for each accumulator.
    [[nodiscard]] constexpr PortableConfig canonical() const {
        PortableConfig config = *this;
        if (scaled()) {
            const int span = b.is_fp4() || a.has_mx_blocks() || b.has_mx_blocks() ? kMxScaleBlock : kScaleBlock;
            config.a = {.element = a.element, .scale = ScaleType::kFP32, .block_k = span};
            config.b = config.a.with_element(b.element);
            if (span == kScaleBlock && b.block_rows % kScaleRows == 0) {
                config.b.block_rows = kScaleRows;
            }
        }
        config.epilogue = {.activation = epilogue.activation};
        return config;
    }

    static constexpr int kRowBytes = 128;
    static constexpr int kControlBytes = 256;
    static constexpr int kStagedPadding = 4;  // floats after each staged row, against bank conflicts

    [[nodiscard]] constexpr bool scaled() const { return a.is_fp8(); }
    [[nodiscard]] constexpr bool has_fp4() const { return b.is_fp4(); }
    [[nodiscard]] constexpr bool can_mirror() const { return !scaled() && tiling.m == tiling.n; }
    [[nodiscard]] constexpr int block_elements() const { return kRowBytes / bytes_of(a.element); }
    [[nodiscard]] constexpr int b_row_bytes() const { return has_fp4() ? kRowBytes / 2 : kRowBytes; }
    [[nodiscard]] constexpr int spans() const { return scaled() ? kScaleBlock / a.block_k : 0; }
    [[nodiscard]] constexpr int b_scale_rows() const { return ceil_div(tiling.n, b.block_rows); }

    [[nodiscard]] constexpr int b_offset() const { return tiling.slices * tiling.m * kRowBytes; }
    [[nodiscard]] constexpr int a_scales_offset() const {
        return b_offset() + tiling.slices * tiling.n * b_row_bytes();
    }
    [[nodiscard]] constexpr int b_scales_offset() const {
        return a_scales_offset() + 4 * tiling.slices * spans() * tiling.m;
    }
    [[nodiscard]] constexpr int stage_bytes() const {
        return round_up(b_scales_offset() + 4 * tiling.slices * spans() * b_scale_rows(), kRowBytes);
    }
    [[nodiscard]] constexpr int staged_bytes() const {
        return 4 * tiling.slices * tiling.m * (tiling.n + kStagedPadding);
    }
    [[nodiscard]] constexpr int shared_bytes(int stages, int early_stages = 0) const {
        return kControlBytes + larger(stages * stage_bytes(), early_stages * stage_bytes() + staged_bytes());
    }
};

// Rows are contiguous and start on 16-byte boundaries. Strides count bytes.
struct PortableOperand {
    const u8* data;
    i64 row_stride;
    i64 group_stride;
    i64 stride_of_first;  // these three are as in KOperand
    i64 stride_of_block;
    bool packed;
    bool packed_scales;  // a word holds the scales of a whole block of K
    bool shuffled_scales;
    MatrixView scales;
    int scale_row_shift;  // log2 of the rows that share a scale
    int scale_k_shift;    // log2 of the spans that share a scale, or a word of packed ones
};

struct PortableGemmParams {
    PortableOperand a;
    PortableOperand b;
    ScheduleShape schedule;
    const int* group_layout;  // for groups of rows
    const KGroup* k_groups;   // for groups along K; only their spans are written
    OutputParams output;
    DType d_type;
    bool stores_vectors;  // c and d can be addressed four columns at a time
    bool pdl_trigger;     // whether the next kernel may start early
    int k;
    int terms;  // GEMMs that are added up into one d
    int stages;
    int early_stages;  // of a tile, which are copied during the epilogue of the previous one
};

}  // namespace gemmsmith::portable
