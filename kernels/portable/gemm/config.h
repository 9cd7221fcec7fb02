// The portable GEMM's configuration, shared memory and parameter.
#pragma once

#include "kernels/sm90/gemm/params.h"

namespace gemmsmith {

// b always takes the 16-row side of the tensor-core instruction, so few rows of a waste little.
struct PortableTiling {
    int m = 16;
    int n = 16;
    int warps_m = 1;
    int warps_n = 1;
    int slices = 1;  // sets of warps that take the blocks of K in turn, and add their sums up at the end
    int max_ctas_per_sm = 1;

    constexpr bool operator==(const PortableTiling&) const = default;

    [[nodiscard]] constexpr int threads() const { return 32 * warps_m * warps_n * slices; }
    [[nodiscard]] constexpr int warp_m() const { return m / warps_m; }
    [[nodiscard]] constexpr int warp_n() const { return n / warps_n; }
};

// Shared memory holds the next tiles and the schedule's state, and then a ring of stages. A finished tile's sums take
// the place of the stages. A stage holds a block of K for each slice:
//
//     a [slice][row][128 bytes]    b [slice][row][128 bytes, or 64 of FP4]    scales of a, of b [slice][span][row]
struct PortableConfig {
    PortableTiling tiling;
    DType a = DType::kE4M3;
    DType b = DType::kE4M3;
    bool fine_scales = false;  // a span of K that shares its scales is 32 elements, and not the whole block
    bool sums_terms = false;   // for Grouping::kSummed

    constexpr bool operator==(const PortableConfig&) const = default;

    static constexpr int kRowBytes = 128;
    static constexpr int kControlBytes = 256;
    static constexpr int kMaxStages = 6;
    static constexpr int kSumsPadding = 4;  // floats after each row of sums, against bank conflicts

    [[nodiscard]] constexpr bool scaled() const { return is_fp8(a); }
    [[nodiscard]] constexpr bool has_fp4() const { return b == DType::kE2M1; }
    [[nodiscard]] constexpr bool can_mirror() const { return !scaled() && tiling.m == tiling.n; }
    [[nodiscard]] constexpr int block_elements() const { return kRowBytes / bytes_of(a); }
    [[nodiscard]] constexpr int b_row_bytes() const { return has_fp4() ? kRowBytes / 2 : kRowBytes; }
    [[nodiscard]] constexpr int spans() const {
        if (!scaled()) {
            return 0;
        }
        return fine_scales ? kScaleBlock / kMxScaleBlock : 1;
    }

    [[nodiscard]] constexpr int b_offset() const { return tiling.slices * tiling.m * kRowBytes; }
    [[nodiscard]] constexpr int a_scales_offset() const {
        return b_offset() + tiling.slices * tiling.n * b_row_bytes();
    }
    [[nodiscard]] constexpr int b_scales_offset() const {
        return a_scales_offset() + 4 * tiling.slices * spans() * tiling.m;
    }
    [[nodiscard]] constexpr int stage_bytes() const {
        return round_up(b_scales_offset() + 4 * tiling.slices * spans() * tiling.n, kRowBytes);
    }
    [[nodiscard]] constexpr int sums_bytes() const { return 4 * tiling.slices * tiling.m * (tiling.n + kSumsPadding); }
    [[nodiscard]] constexpr int shared_bytes(int stages) const {
        return kControlBytes + larger(stages * stage_bytes(), sums_bytes());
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
    bool packed_scales;  // a word holds those of a whole block of K
    bool shuffled_scales;
    ScaleParams scales;
    int scale_row_shift;  // log2 of the rows that share a scale
    int scale_k_shift;    // log2 of the spans that share one, or that share a word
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
    bool pdl_trigger;     // as in GemmParams
    int k;
    int terms;  // products that are added up
    int stages;
};

}  // namespace gemmsmith
