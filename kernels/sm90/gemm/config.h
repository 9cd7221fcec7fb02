// What a Hopper GEMM kernel is compiled for. Sizes, strides, stage counts and split-K are run-time values.
//
// `wgmma` multiplies 64 rows of a *left* operand by `width` rows of a *right* one. The wide family has a on the left.
// The swap-AB family has b there, so that a tile can have as few as 8 rows of a.
//
// Kernels take a config as a `const GemmConfig&` template argument. NVRTC 13.2 and 13.5 would load one that is passed
// by value from global memory.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/epilogue.h"
#include "kernels/common/format.h"
#include "kernels/common/prologue.h"
#include "kernels/common/schedule/grouping.h"
#include "kernels/sm90/registers.h"

namespace gemmsmith::sm90 {

constexpr int kMmaRows = 64;
constexpr int kWarpRows = 16;     // each warp's share of a wgmma's 64 rows
constexpr int kBlockBytes = 128;  // a *block* of K: what one row of a tile holds in one pipeline stage
constexpr int kFp4RowBytes = kBlockBytes / 2;
constexpr int kResidualBoxColumns = kBlockBytes / 2;

enum class Family : unsigned char { kWide, kSwapAB };

// Each consumer warpgroup computes left_parts x right_parts *MMA subtiles* of 64 x width, one for each wgmma shape. The
// warpgroups divide the left operand's rows between them.
struct Tiling {
    Family family = Family::kWide;
    int warpgroups = 1;
    int left_parts = 1;
    int right_parts = 1;
    int width = 8;
    int partials = 1;                // with 2, a subtile is multiplied while the one before it is promoted
    int unroll = 1;                  // K blocks between two points at which no wgmma of the warpgroup is in flight
    bool overlaps_epilogue = false;  // a tile is stored while the next one's first wgmmas run
    int max_ctas_per_sm = 1;         // sets the budgets of registers and of shared memory
    bool rotated = false;  // the mainloop branches with a wgmma in flight; needs one partial and overlaps_epilogue
    int dequant_warpgroups = 0;  // 1 for FP4 weights in the wide family
    bool streams_k = false;      // kernels/common/schedule/stream_k.h; needs overlaps_epilogue

    GEMMSMITH_FIELDS(family, warpgroups, left_parts, right_parts, width, partials, unroll, overlaps_epilogue,
                     max_ctas_per_sm, rotated, dequant_warpgroups, streams_k)
    constexpr bool operator==(const Tiling&) const = default;

    [[nodiscard]] constexpr bool swap_ab() const { return family == Family::kSwapAB; }
    [[nodiscard]] constexpr int subtiles() const { return left_parts * right_parts; }
    [[nodiscard]] constexpr int left_part(int subtile) const { return subtile / right_parts; }
    [[nodiscard]] constexpr int right_part(int subtile) const { return subtile % right_parts; }
    [[nodiscard]] constexpr int left_rows() const { return warpgroups * left_parts * kMmaRows; }
    [[nodiscard]] constexpr int right_rows() const { return right_parts * width; }
    [[nodiscard]] constexpr int m() const { return swap_ab() ? right_rows() : left_rows(); }
    [[nodiscard]] constexpr int n() const { return swap_ab() ? left_rows() : right_rows(); }
    [[nodiscard]] constexpr int consumer_warps() const { return 4 * warpgroups; }
    [[nodiscard]] constexpr int threads() const { return 128 * (warpgroups + 1 + dequant_warpgroups); }
    // The CTAs that an SM has registers for. A lone warpgroup could not address all that one CTA would get.
    [[nodiscard]] constexpr int register_shares() const { return larger(max_ctas_per_sm, warpgroups == 1 ? 2 : 1); }
    [[nodiscard]] constexpr RegisterBudget registers() const {
        return {warpgroups, register_shares(), dequant_warpgroups};
    }
};

enum class Schedule : unsigned char { kDense, kRowGroups, kKGroups, kBatch, kSymmetric, kSummed, kSlots, kSummedSlots };

struct GemmConfig {
    Tiling tiling;
    OperandFormat a = kFp8Rows;
    OperandFormat b = kFp8Blocks;
    PrologueKind prologue = PrologueKind::kNone;
    EpilogueConfig epilogue;
    Store store = Store::kVectors;
    Schedule schedule = Schedule::kDense;
    bool a_transposed = false;  // MN-major, which only the 16-bit wgmma can read
    bool b_transposed = false;
    bool a_gathered = false;  // through an index for each row (kernels/sm90/gemm/row_gather.cuh)
    bool guarded = false;     // flags on the GPU decide whether it has any tiles (kernels/sm90/gemm/widen.cuh)

    GEMMSMITH_FIELDS(tiling, a, b, prologue, epilogue, store, schedule, a_transposed, b_transposed, a_gathered, guarded)
    constexpr bool operator==(const GemmConfig&) const = default;

    // Drops the distinctions that the kernel reads from its parameters, so that such GEMMs share one kernel.
    [[nodiscard]] constexpr GemmConfig canonical() const {
        GemmConfig config = *this;
        if (has_step_scales()) {
            config.a = {.element = a.element, .scale = ScaleType::kFP32, .block_k = kMxScaleBlock};
            config.b = config.a.with_element(b.element);
            config.b.block_rows = b.block_rows == 1 ? 1 : kMxScaleBlock;
        } else if (fp4()) {
            config.b = kMxFp4.with_scale(b.scale);
        } else if (scaled() && !b.has_row_scales() && !b.has_channel_scales()) {
            config.b = kFp8Blocks.with_element(b.element);  // a scale that spans more is read with a stride of 0
        }
        if (scaled() && !has_step_scales()) {
            config.a = kFp8Rows.with_element(a.element);
        }
        if (epilogue.is_gated()) {
            config.epilogue.gate = Gate::kSwiglu;
        }
        // A swap-AB tile has so few values of c that single loads do, and FP4's ring of stages has no room for them.
        if (has_slots() || (loads_c_by_tma() && (tiling.swap_ab() || fp4()))) {
            config.store = Store::kElements;
        }
        return config;
    }

    [[nodiscard]] constexpr bool has_prologue() const { return prologue != PrologueKind::kNone; }
    // Whether the kernel is that of kernels/sm90/gemm/slot_gemm.cuh.
    [[nodiscard]] constexpr bool has_slots() const {
        return schedule == Schedule::kSlots || schedule == Schedule::kSummedSlots;
    }
    [[nodiscard]] constexpr int threads() const {
        return has_slots() ? 32 * (tiling.consumer_warps() + 1) : tiling.threads();
    }
    [[nodiscard]] constexpr bool loads_a_by_tma() const { return !has_prologue() && !a_gathered; }
    // The warps that dequantise a full stage before the consumers read it.
    [[nodiscard]] constexpr int finishing_warps() const { return 4 * tiling.dequant_warpgroups; }
    // The warps that add to each stage with cp.async: the scale loader, and the spare warp if it helps to gather a.
    [[nodiscard]] constexpr int copying_warps() const { return a_gathered ? 2 : (scaled() && !has_slots() ? 1 : 0); }
    // Whether tiles can come from kernels/sm90/gemm/tile_counter.cuh. Swap-AB tiles are too short to hide its latency.
    // The schedule for a group number in each row leaves it no register in the smaller of the producers' budgets.
    [[nodiscard]] constexpr bool can_count_tiles(Grouping grouping = Grouping::kNone) const {
        const bool is_for_short_gemms = schedule == Schedule::kDense && tiling.m() * tiling.n() < 128 * 128;
        return !tiling.swap_ab() && !is_for_short_gemms &&
               (grouping != Grouping::kRowIndices || tiling.registers().producer > 32);
    }
    [[nodiscard]] constexpr bool stores_vectors() const { return store != Store::kElements; }
    [[nodiscard]] constexpr bool loads_c_by_tma() const { return store == Store::kVectorsWithC; }
    // The TMA boxes of a tile of c, and the stages that they take (kernels/sm90/gemm/residual.cuh).
    [[nodiscard]] constexpr int c_boxes() const {
        return loads_c_by_tma() ? ceil_div(tiling.n(), kResidualBoxColumns) : 0;
    }
    [[nodiscard]] constexpr int c_stages() const { return ceil_div(c_boxes(), (tiling.m() + tiling.n()) / tiling.m()); }

    [[nodiscard]] constexpr bool scaled() const { return a.is_fp8(); }
    [[nodiscard]] constexpr bool fp4() const { return b.is_fp4(); }
    // Whether the mainloop is that of kernels/sm90/gemm/step_main_loop.cuh, which promotes every 32 of K.
    [[nodiscard]] constexpr bool has_step_scales() const {
        return scaled() && (a.has_mx_blocks() || (!fp4() && (b.has_mx_blocks() || b.block_rows == kMxScaleBlock)));
    }
    [[nodiscard]] constexpr bool swiglu() const { return epilogue.is_gated(); }
    [[nodiscard]] constexpr int d_bytes() const { return bytes_of(epilogue.d); }
    // An FP8 b has a scale for each row, as in a weight gradient. FP4 has mainloops of its own.
    [[nodiscard]] constexpr bool b_row_scales() const { return b.has_row_scales() && !fp4(); }
    // The scales of b are applied once, by the epilogue. The mainloop promotes with those of a alone.
    [[nodiscard]] constexpr bool has_column_scale() const { return b.has_channel_scales(); }
    // Whether the epilogue changes the accumulator even without alpha and a bias.
    [[nodiscard]] constexpr bool always_applies_epilogue() const {
        return has_column_scale() || epilogue.activation != Activation::kNone;
    }
    [[nodiscard]] constexpr bool folds_in_registers() const {
        return fp4() && tiling.swap_ab() && tiling.width > 16 && !has_step_scales();
    }
    [[nodiscard]] constexpr int b_row_bytes() const { return fp4() ? kFp4RowBytes : kBlockBytes; }
    [[nodiscard]] constexpr int block_elements() const { return kBlockBytes / bytes_of(a.element); }
    [[nodiscard]] constexpr bool left_transposed() const { return tiling.swap_ab() ? b_transposed : a_transposed; }
    [[nodiscard]] constexpr bool right_transposed() const { return tiling.swap_ab() ? a_transposed : b_transposed; }

    // Whether the host knows every tile. Otherwise the tiles depend on a layout of groups in GPU memory.
    [[nodiscard]] constexpr bool has_known_tiles() const {
        return schedule != Schedule::kRowGroups && schedule != Schedule::kKGroups;
    }
    [[nodiscard]] constexpr bool has_one_output() const {
        return schedule == Schedule::kDense || schedule == Schedule::kSummed;
    }
    // Whether a CTA's first tile comes from kernels/common/schedule/first_wave.h, while its barriers are set up.
    [[nodiscard]] constexpr bool uses_first_wave() const { return has_one_output() && !tiling.streams_k && !guarded; }
    [[nodiscard]] constexpr bool has_padding() const {
        return schedule == Schedule::kRowGroups && !swiglu() && !a_gathered;
    }
    [[nodiscard]] constexpr bool can_split_k() const { return !tiling.overlaps_epilogue && has_one_output(); }

    // Whether the epilogue is that of kernels/sm90/gemm/pipelined_epilogue.cuh.
    [[nodiscard]] constexpr bool pipelines_epilogue() const { return tiling.rotated && d_bytes() == 2 && !swiglu(); }
    [[nodiscard]] constexpr int least_store_buffers() const { return pipelines_epilogue() ? 2 : 1; }

    // Whether the last wave can give each of a tile's two MMA subtiles to a CTA of its own (TailWave in
    // kernels/common/schedule/schedule.h).
    [[nodiscard]] constexpr bool can_split_tail() const {
        const bool whole_epi_tiles = tiling.right_parts == 1 || tiling.width % epi_tile_width() == 0;
        // SwiGLU needs both subtiles in one thread, and the other grouped kernels have no register to spare.
        const bool plain_groups = schedule == Schedule::kRowGroups && !b_row_scales() && d_bytes() == 2;
        return tiling.subtiles() == 2 && whole_epi_tiles && scaled() && !fp4() && stores_vectors() && !swiglu() &&
               !tiling.streams_k && (schedule == Schedule::kDense || plain_groups);
    }
    // Whether a CTA with one subtile of a split tile loads only that half of b's tile.
    [[nodiscard]] constexpr bool tail_splits_b() const { return can_split_tail() && tiling.right_parts == 2; }

    // Whether a TMA reduction can add the result to d.
    [[nodiscard]] constexpr bool can_accumulate() const {
        return !tiling.swap_ab() && store == Store::kVectors && epilogue.d == DType::kFP32 &&
               schedule != Schedule::kRowGroups;
    }

    [[nodiscard]] constexpr bool can_multicast() const { return schedule != Schedule::kSymmetric && !has_prologue(); }

    // Each of two CTAs multicasts half of the tile. A half must be whole TMA boxes and whole groups of 8 rows.
    [[nodiscard]] constexpr bool can_multicast_a() const {
        return can_multicast() && !tiling.swap_ab() && tiling.m() % (a_transposed ? 2 * kMmaRows : 16) == 0;
    }
    [[nodiscard]] constexpr bool can_multicast_b() const {
        return can_multicast() && tiling.n() % (b_transposed ? 2 * kMmaRows : 16) == 0 &&
               (has_known_tiles() || !tiling.swap_ab());  // a small group would leave one CTA idle
    }

    // A group of rows may fill little of a tile. Then a is loaded in TMA boxes of this many rows, up to the group's
    // end. 0 if the kernel always loads whole tiles.
    [[nodiscard]] constexpr int short_box_rows() const {
        const int rows = tiling.m() > 64 ? 32 : 16;
        return schedule == Schedule::kRowGroups && !a_transposed && !a_gathered && rows < tiling.m() ? rows : 0;
    }

    // A *segment* is a run of a tile's columns that always share one scale of b, wherever the tile starts.
    [[nodiscard]] constexpr int segment_columns() const {
        if (has_step_scales()) {
            return smaller(tiling.n() & -tiling.n(), b.block_rows);
        }
        if (fp4() || has_column_scale()) {
            return tiling.n();
        }
        const int lowest_set_bit = tiling.n() & -tiling.n();
        return b_row_scales() ? 1 : smaller(lowest_set_bit, kScaleRows);
    }
    [[nodiscard]] constexpr int segments() const { return tiling.n() / segment_columns(); }

    // A symmetric GEMM stores each tile a second time, transposed, as the swap-AB family would store it.
    [[nodiscard]] constexpr GemmConfig mirrored() const {
        GemmConfig config = *this;
        config.tiling.family = Family::kSwapAB;
        return config;
    }

    // An *epilogue subtile* (epi_tile) is what one warp stores at once: its 16 rows of the left operand by this many
    // rows of the right one.
    [[nodiscard]] constexpr int epi_tile_width() const {
        return smaller(tiling.swap_ab() ? 16 : kBlockBytes / d_bytes(), tiling.right_rows());
    }
    [[nodiscard]] constexpr int epi_tiles_per_part() const { return ceil_div(tiling.right_rows(), epi_tile_width()); }
    [[nodiscard]] constexpr int epi_tiles_per_warp() const { return tiling.left_parts * epi_tiles_per_part(); }
    [[nodiscard]] constexpr int width_of_epi_tile(int epi_tile) const {
        return smaller(epi_tile_width(), tiling.right_rows() - epi_tile % epi_tiles_per_part() * epi_tile_width());
    }
};

}  // namespace gemmsmith::sm90
