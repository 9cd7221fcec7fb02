// The Blackwell GEMM's configuration and parameter.
//
// The operands are always swapped. A CTA's 128 rows of b are the lanes of tensor memory (TMEM), and the tile's rows of
// a are its columns. So few rows of a waste little, both CTAs of a pair always work on the same group of rows, and a
// warp of the epilogue holds 32 neighbours in a row of d, which it stores with no transpose.
#pragma once

#include "kernels/common/epilogue.h"
#include "kernels/common/matrix_view.h"
#include "kernels/common/schedule/k_groups.h"
#include "kernels/common/schedule/schedule.h"

namespace gemmsmith::sm100 {

constexpr int kTileColumns = 128;  // of d, in one CTA
constexpr int kBlockBytes = 128;   // of each row in a stage. FP4 is padded to a byte for each value
constexpr int kBlockSteps = 4;     // the MMAs of a block of K
constexpr int kBoxRows = 64;       // of a transposed tile, since the swizzle spans 128 bytes
constexpr int kAtomRows = 128;     // whose scales one tcgen05.cp copies
constexpr int kAtomColumns = 4;    // that they take in TMEM
constexpr int kTmemColumns = 512;
// A CTA takes all the SM's shared memory, so no second one can be resident and wait for its TMEM.
constexpr int kSharedBytes = 232448;

enum class MainLoop : unsigned char {
    kPlain,        // BF16 and FP16
    kPromoted,     // FP32 scales: each block of K gets a fresh partial sum, which is scaled and added in registers
    kBlockScaled,  // UE8M0 scales, which the tensor cores apply
    kMixed,        // the tensor cores apply b's UE8M0 scales, and the promotion a's FP32 ones
};

struct Tiling {
    int m = 16;    // rows of a: a power of two from 16 to 256
    int ctas = 1;  // 2 for a CTA pair, in which each loads half of those rows and has its own columns

    GEMMSMITH_FIELDS(m, ctas)
    constexpr bool operator==(const Tiling&) const = default;

    [[nodiscard]] constexpr int loaded_rows() const { return m / ctas; }
    [[nodiscard]] constexpr int consumer_warps() const { return m >= 128 ? 8 : 4; }
    [[nodiscard]] constexpr int consumer_rows() const { return 4 * m / consumer_warps(); }
    [[nodiscard]] constexpr bool can_split_k() const { return ctas == 1 && m <= 64; }
    // With 64 sums or more in each thread, the consumers need the registers that the producers can spare.
    [[nodiscard]] constexpr bool moves_registers() const { return consumer_rows() >= 64; }
};

enum ProducerWarp { kTileLoader, kMmaIssuer, kScaleLoader, kScalePreparer, kScheduler, kSpare, kProducerWarps };

constexpr int kProducerRegisters = 64;  // where registers are moved

// The element types, the layouts, the grouping and the whole epilogue are run-time values. That leaves so few kernels
// that `gemmsmith selftest` can run every one.
struct GemmConfig {
    MainLoop loop = MainLoop::kPlain;
    Tiling tiling;

    GEMMSMITH_FIELDS(loop, tiling)
    constexpr bool operator==(const GemmConfig&) const = default;

    [[nodiscard]] constexpr bool scaled() const { return loop != MainLoop::kPlain; }
    [[nodiscard]] constexpr bool promotes() const { return loop == MainLoop::kPromoted || loop == MainLoop::kMixed; }
    [[nodiscard]] constexpr bool block_scaled() const {
        return loop == MainLoop::kBlockScaled || loop == MainLoop::kMixed;
    }
    [[nodiscard]] constexpr int block_elements() const { return scaled() ? kBlockBytes : kBlockBytes / 2; }

    // setmaxnreg acts on whole warpgroups, so with it the producers fill two.
    [[nodiscard]] constexpr int threads() const {
        return 32 * (tiling.consumer_warps() + (tiling.moves_registers() ? 8 : kProducerWarps));
    }
    [[nodiscard]] constexpr int entry_registers() const { return 65536 / threads() / 8 * 8; }
    [[nodiscard]] constexpr int consumer_registers() const {
        return smaller(232, entry_registers() + (entry_registers() - kProducerRegisters) * 8 / tiling.consumer_warps());
    }

    [[nodiscard]] constexpr int a_atoms() const { return ceil_div(tiling.m, kAtomRows); }
    [[nodiscard]] constexpr int tile_bytes() const { return (kTileColumns + tiling.loaded_rows()) * kBlockBytes; }
    [[nodiscard]] constexpr int stages() const {
        constexpr int kControlBytes = 2048;
        return (kSharedBytes - kControlBytes) / (tile_bytes() + (scaled() ? 4 * kAtomRows * (1 + a_atoms()) : 0));
    }

    // TMEM holds the accumulators, and then each stage's own columns of scales.
    [[nodiscard]] constexpr int scale_columns() const { return block_scaled() ? kAtomColumns * (1 + a_atoms()) : 0; }
    [[nodiscard]] constexpr int accumulators() const {
        return smaller(promotes() ? 4 : 2, (kTmemColumns - stages() * scale_columns()) / tiling.m);
    }
};

struct MmaOperand {
    DType type;
    bool transposed;
};

// The instruction descriptor of tcgen05.mma, whose left operand is b.
constexpr u32 instruction_descriptor(const GemmConfig& config, MmaOperand b, MmaOperand a) {
    const auto code = [](DType type) {
        return type == DType::kE2M1 ? 5U : (type == DType::kBF16 || type == DType::kE5M2 ? 1U : 0U);
    };
    constexpr u32 kUe8m0Scales = 1U << 23;
    constexpr u32 kFp32Sums = 1U << 4;
    return (config.block_scaled() ? kUe8m0Scales : kFp32Sums) | code(b.type) << 7 | code(a.type) << 10 |
           u32{b.transposed} << 15 | u32{a.transposed} << 16 | config.tiling.m / 8 << 17 |
           config.tiling.ctas * kTileColumns / 16 << 24;
}

// Both are what Triton emits.
static_assert(instruction_descriptor({MainLoop::kPlain, {128}}, {DType::kBF16, false}, {DType::kBF16, false}) ==
              0x08200490);
static_assert(instruction_descriptor({MainLoop::kBlockScaled, {128, 2}}, {DType::kE4M3, false},
                                     {DType::kE2M1, false}) == 0x10A01400);

struct OperandParams {
    MatrixView scales;
    int scale_row_shift;    // log2 of the rows that share a scale
    int scale_block_shift;  // log2 of the blocks of K that share a word of scales
    bool shuffled_scales;
    bool transposed;
    bool grouped;  // the tensor map has a matrix for each group
    CachePolicy policy = CachePolicy::kNormal;
};

struct GemmParams {
    TensorMap a_map;
    TensorMap b_map;
    OperandParams a;
    OperandParams b;
    ScheduleShape schedule;
    const int* group_layout;  // for groups of rows
    const KGroup* k_groups;   // for groups along K, in place of the two maps
    OutputParams output;
    int k;
    u32 instruction;  // its descriptor
    int stage_bytes;  // that TMA delivers to all CTAs of the group. FP4 counts without its padding
    DType d_type;
    Activation activation;
    bool has_one_b_scale;  // an FP32 scale of b covers a tile's columns
    bool clears_vectors;   // d's rows start and end on 16-byte boundaries
    bool pdl_trigger;      // whether the next kernel may start early
    int watchdog_ms;       // 0 for none
};

}  // namespace gemmsmith::sm100
