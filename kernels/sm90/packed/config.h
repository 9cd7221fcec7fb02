// What selects a kernel for prepacked weights, and how it lays out shared memory. The host includes this too.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/epilogue.h"
#include "kernels/common/prepacked.h"
#include "kernels/common/prologue.h"
#include "kernels/common/schedule/schedule.h"
#include "kernels/sm90/registers.h"

namespace gemmsmith::sm90::packed {

constexpr int kSteps = kScaleBlock / kMxScaleBlock;  // wgmmas in a block of K
constexpr int kProducerWarps = 4;
constexpr int kQueueDepth = 4;
constexpr int kMostWidths = 4;
constexpr int kMostConsumerWarps = 8;
constexpr int kEpiTileValues = 8;  // of a thread
constexpr int kEpiTileBytes = 32 * kEpiTileValues * 4;

// b takes the 64-row side of wgmma, and a its other side, except in the one wide tiling.
struct Tiling {
    int width = 8;     // rows of a
    int subtiles = 1;  // of 64 rows of b, for each warpgroup. They share the scales of a that a thread reads
    int warpgroups = 1;
    int max_ctas_per_sm = 1;
    Multicast multicast = Multicast::kNone;  // or kA

    GEMMSMITH_FIELDS(width, subtiles, warpgroups, max_ctas_per_sm, multicast)
    constexpr bool operator==(const Tiling&) const = default;

    [[nodiscard]] constexpr bool is_wide() const { return width == 256; }
    [[nodiscard]] constexpr int paired_ctas() const { return multicast == Multicast::kNone ? 1 : 2; }
    [[nodiscard]] constexpr int consumer_warps() const { return 4 * warpgroups; }
    [[nodiscard]] constexpr int slabs() const { return consumer_warps() * subtiles; }
    [[nodiscard]] constexpr int n() const { return prepacked::kSlabRows * slabs(); }

    [[nodiscard]] constexpr int expander_warps() const { return is_wide() ? 4 : 0; }

    // A wide tile's sums and partial sum take 192 registers. The expander gets as many as the producers.
    [[nodiscard]] constexpr RegisterBudget registers() const {
        RegisterBudget budget{warpgroups, max_ctas_per_sm, expander_warps() / 4};
        if (is_wide()) {
            budget.consumer = 216;
            budget.producer = 40;
        }
        return budget;
    }

    // A tile with fewer rows takes a narrower wgmma: the first multiple of width_step() that holds them.
    [[nodiscard]] constexpr int widths() const { return width >= 64 ? kMostWidths : (width >= 32 ? 2 : 1); }
    [[nodiscard]] constexpr int width_step() const { return width / widths(); }
    [[nodiscard]] constexpr int width_index(int rows) const { return larger(rows - 1, 0) / width_step(); }

    // A warp's results leave in epilogue subtiles, each of all its columns of d and 8 or 16 rows.
    [[nodiscard]] constexpr int epi_tile_rows() const { return 16 / subtiles; }
    [[nodiscard]] constexpr int epi_tiles() const { return ceil_div(width, epi_tile_rows()); }
};

enum class Schedule : unsigned char { kDense, kRowGroups, kSlots, kSummedSlots };

struct Config {
    Tiling tiling;
    Schedule schedule = Schedule::kDense;
    int a_block = kScaleBlock;  // elements of K that share a scale of a
    EpilogueConfig epilogue;
    Store store = Store::kVectors;

    GEMMSMITH_FIELDS(tiling, schedule, a_block, epilogue, store)
    constexpr bool operator==(const Config&) const = default;

    [[nodiscard]] constexpr bool has_slots() const {
        return schedule == Schedule::kSlots || schedule == Schedule::kSummedSlots;
    }
    [[nodiscard]] constexpr int threads() const {
        return 32 * (tiling.consumer_warps() + tiling.expander_warps() + (has_slots() ? 1 : kProducerWarps));
    }
    [[nodiscard]] constexpr int a_scales_in_block() const { return kScaleBlock / a_block; }
    [[nodiscard]] constexpr bool can_split_k() const {
        return schedule == Schedule::kDense && tiling.subtiles == 1 && !tiling.is_wide() && tiling.paired_ctas() == 1 &&
               !epilogue.is_gated();
    }
};

// Offsets in a stage, which holds one block of K. It starts with the tile of a, whose swizzle repeats every 1024 bytes.
struct StageLayout {
    int codes;
    int records;
    int headers;  // only in a tile's first stage
    int a_scales;
    int a_scale_pitch;  // from those of one step to the next's, with blocks of 32
    int full;           // the two barriers
    int empty;
    int bytes;

    constexpr explicit StageLayout(const Config& config)
        : codes(config.has_slots() ? 0 : config.tiling.width * kScaleBlock),
          records(codes + config.tiling.slabs() * prepacked::kBlockBytes),
          headers(records + config.tiling.slabs() * prepacked::kRecordBytes),
          a_scales(headers + config.tiling.slabs() * prepacked::kRecordBytes),
          a_scale_pitch(4 * round_up(config.tiling.width, 16)),
          full(a_scales + config.a_scales_in_block() * a_scale_pitch),
          empty(full + 8),
          bytes(round_up(empty + 8, config.has_slots() ? 128 : 1024)) {}
};

// Where a row's float is in a table, in which the four of each 16 that a thread needs for wgmma's width are adjacent.
constexpr int scale_offset(int row) {
    return 4 * (row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2);
}

// Only in the wide tiling.
constexpr int kExpandedBuffers = 3;
constexpr int kExpandedBytes = 128 * kScaleBlock;
constexpr int kColumnTables = 4;  // the expander may be three tiles ahead of the one that is being stored
constexpr int kColumnTableBytes = 2 * 128 * 4;

struct Control {
    alignas(16) Tile tiles[kQueueDepth];
    u64 tile_full[kQueueDepth];
    u64 tile_empty[kQueueDepth];
    u64 delivered[kMostConsumerWarps];  // split-K: the other CTAs' sums for a warp are in
    u64 expanded[kExpandedBuffers];
    u64 finished;  // for the watchdog
};

constexpr int kGatedRowsAtOnce = 32;
constexpr int kGatedColumns = 2 * kScaleBlock;  // of a tile: gate and up for one block of d

// The stages come first.
struct SharedLayout {
    int staging = 0;  // where the stages end: the epilogue's buffers, or the wide tiling's
    int reduction_buffer = 0;
    int control = 0;
    int bytes = 0;

    constexpr SharedLayout() = default;
    constexpr SharedLayout(const Config& config, int stages, int split_k)
        : staging(stages * StageLayout(config).bytes) {
        const int warps = config.tiling.consumer_warps();
        const int wide_bytes = kExpandedBuffers * kExpandedBytes + kColumnTables * kColumnTableBytes;
        const int store_bytes =
            config.epilogue.is_gated() ? kGatedRowsAtOnce * kGatedColumns * 2 : warps * kEpiTileBytes;
        reduction_buffer = staging + (config.tiling.is_wide() ? wide_bytes : store_bytes);
        control =
            reduction_buffer + ceil_div(warps * config.tiling.epi_tiles(), split_k) * (split_k - 1) * kEpiTileBytes;
        bytes = control + static_cast<int>(sizeof(Control));
    }
};

}  // namespace gemmsmith::sm90::packed
