// What a GEMM kernel is specialised on. Sizes, strides, stage counts and splits are not here: they are run-time values.
//
// `wgmma` multiplies 64 rows of a *left* operand by `width` rows of a *right* one. The wide family has a on the left.
// The skinny family has b there, so that a tile can be as few as 8 rows of a.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/epilogue.h"
#include "kernels/common/format.h"
#include "kernels/sm90/registers.h"

namespace gemmsmith::sm90 {

constexpr int kMmaRows = 64;
constexpr int kWarpRows = 16;     // of a wgmma's 64
constexpr int kBlockBytes = 128;  // of K, in one row of one stage
constexpr int kFp4RowBytes = kBlockBytes / 2;

enum class Family : unsigned char { kWide, kSwapAB };

// Each consumer warpgroup computes left_parts x right_parts pieces of 64 x width. Warpgroups stack on the left side.
struct Tiling {
    Family family = Family::kWide;
    int warpgroups = 1;
    int left_parts = 1;
    int right_parts = 1;
    int width = 8;
    int partials = 1;                // with 2, one piece is multiplied while the one before it is scaled and added
    int unroll = 1;                  // K blocks between two points at which no wgmma of the warpgroup is in flight
    bool overlaps_epilogue = false;  // store a tile while the next one's first pieces are multiplied
    int max_ctas_per_sm = 1;         // that the register budget leaves room for
    bool rotated = false;  // the loop's branch lies where a wgmma is in flight; needs one partial and overlaps_epilogue
    int dequant_warpgroups = 0;  // 1 for FP4 weights in the wide family

    GEMMSMITH_FIELDS(family, warpgroups, left_parts, right_parts, width, partials, unroll, overlaps_epilogue,
                     max_ctas_per_sm, rotated, dequant_warpgroups)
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
    [[nodiscard]] constexpr RegisterBudget registers() const {
        return {warpgroups, max_ctas_per_sm, dequant_warpgroups};
    }
};

enum class Schedule : unsigned char { kDense, kRowGroups, kKGroups, kBatch, kSymmetric, kSummed };

struct GemmConfig {
    Tiling tiling;
    OperandFormat a = kFp8Rows;
    OperandFormat b = kFp8Blocks;
    EpilogueConfig epilogue;
    Store store = Store::kVectors;
    Schedule schedule = Schedule::kDense;
    bool a_transposed = false;  // its columns are contiguous, which only the 16-bit wgmma can read
    bool b_transposed = false;

    GEMMSMITH_FIELDS(tiling, a, b, epilogue, store, schedule, a_transposed, b_transposed)
    constexpr bool operator==(const GemmConfig&) const = default;

    // Drops the distinctions that the kernel reads from its parameters, so that such GEMMs share one kernel.
    [[nodiscard]] constexpr GemmConfig canonical() const {
        GemmConfig config = *this;
        if (fp4()) {
            config.b = kMxFp4.with_scale(b.scale);
        } else if (scaled() && !b.has_row_scales() && !b.has_channel_scales()) {
            config.b = kFp8Blocks.with_element(b.element);  // a scale that spans more is read with a stride of 0
        }
        if (scaled()) {
            config.a = kFp8Rows.with_element(a.element);
        }
        if (epilogue.is_gated()) {
            config.epilogue.gate = Gate::kSwiglu;
        }
        return config;
    }

    [[nodiscard]] constexpr bool scaled() const { return a.is_fp8(); }
    [[nodiscard]] constexpr bool fp4() const { return b.is_fp4(); }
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
    [[nodiscard]] constexpr bool folds_in_registers() const { return fp4() && tiling.swap_ab() && tiling.width > 16; }
    [[nodiscard]] constexpr int b_row_bytes() const { return fp4() ? kFp4RowBytes : kBlockBytes; }
    [[nodiscard]] constexpr int block_elements() const { return kBlockBytes / bytes_of(a.element); }
    [[nodiscard]] constexpr bool left_transposed() const { return tiling.swap_ab() ? b_transposed : a_transposed; }
    [[nodiscard]] constexpr bool right_transposed() const { return tiling.swap_ab() ? a_transposed : b_transposed; }

    // Whether the host knows every tile. Otherwise they depend on a layout in device memory.
    [[nodiscard]] constexpr bool has_known_tiles() const {
        return schedule != Schedule::kRowGroups && schedule != Schedule::kKGroups;
    }
    [[nodiscard]] constexpr bool has_one_output() const {
        return schedule == Schedule::kDense || schedule == Schedule::kSummed;
    }
    [[nodiscard]] constexpr bool has_padding() const { return schedule == Schedule::kRowGroups && !swiglu(); }
    [[nodiscard]] constexpr bool can_split_k() const { return !tiling.overlaps_epilogue && has_one_output(); }

    // Whether the epilogue is that of kernels/sm90/gemm/pipelined_epilogue.cuh.
    [[nodiscard]] constexpr bool pipelines_epilogue() const { return tiling.rotated && d_bytes() == 2 && !swiglu(); }
    [[nodiscard]] constexpr int least_store_buffers() const { return pipelines_epilogue() ? 2 : 1; }

    // Whether two blocks can each compute and store one piece of a tile (TailWave in
    // kernels/common/schedule/schedule.h).
    [[nodiscard]] constexpr bool can_split_tail() const {
        const bool whole_epi_tiles = tiling.right_parts == 1 || tiling.width % epi_tile_width() == 0;
        // A thread needs both pieces for SwiGLU, and the other kernels for groups have no register to spare.
        const bool plain_groups = schedule == Schedule::kRowGroups && !b_row_scales() && d_bytes() == 2 && !swiglu();
        return tiling.subtiles() == 2 && whole_epi_tiles && scaled() && !fp4() && store == Store::kVectors &&
               (schedule == Schedule::kDense || plain_groups);
    }
    // Whether such a block loads only its piece's half of b.
    [[nodiscard]] constexpr bool tail_splits_b() const { return can_split_tail() && tiling.right_parts == 2; }

    // Whether the copy engine can add the product to d.
    [[nodiscard]] constexpr bool can_accumulate() const {
        return !tiling.swap_ab() && store == Store::kVectors && epilogue.d == DType::kFP32 &&
               schedule != Schedule::kRowGroups;
    }

    [[nodiscard]] constexpr bool can_multicast() const { return schedule != Schedule::kSymmetric; }

    // Each block of a pair loads half of the shared tile, which must be whole boxes and whole groups of 8 rows.
    [[nodiscard]] constexpr bool can_multicast_a() const {
        return can_multicast() && !tiling.swap_ab() && tiling.m() % (a_transposed ? 2 * kMmaRows : 16) == 0;
    }
    [[nodiscard]] constexpr bool can_multicast_b() const {
        return can_multicast() && tiling.n() % (b_transposed ? 2 * kMmaRows : 16) == 0 &&
               (has_known_tiles() || !tiling.swap_ab());  // a small group would leave one block idle
    }

    // A group may fill little of a tile. Then a is loaded in boxes of this many rows, and only as far as it goes.
    [[nodiscard]] constexpr int short_box_rows() const {
        const int rows = tiling.m() > 64 ? 32 : 16;
        return schedule == Schedule::kRowGroups && !a_transposed && rows < tiling.m() ? rows : 0;
    }

    // Tiles start at multiples of their width, so a run of this many columns never crosses into the next scale of b.
    [[nodiscard]] constexpr int segment_columns() const {
        if (fp4() || has_column_scale()) {
            return tiling.n();
        }
        const int lowest_set_bit = tiling.n() & -tiling.n();
        return b_row_scales() ? 1 : smaller(lowest_set_bit, kScaleRows);
    }
    [[nodiscard]] constexpr int segments() const { return tiling.n() / segment_columns(); }

    // A symmetric product stores a tile a second time, transposed, as the skinny family would store it.
    [[nodiscard]] constexpr GemmConfig mirrored() const {
        GemmConfig config = *this;
        config.tiling.family = Family::kSwapAB;
        return config;
    }

    // A slab is what one warp stores at once: its 16 rows of the left operand by this many of the right one.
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
