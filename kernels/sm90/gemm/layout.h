// A GEMM CTA's shared memory. The host sizes the launch from this file, and the kernel addresses by it.
//
//     tiles             stages x (left tile, right tile), aligned to 1024 bytes for the swizzle
//     staging           consumer warps x store buffers, aligned likewise
//     reordered         two copies of a's tile for each warpgroup, aligned likewise; only for fp4_folding_loop.cuh
//     reduction buffer  for split-K: the other CTAs' partial results, sent through DSMEM. It may alias the tiles
//     headers           stages x (full barrier, empty barrier, b's scales, a's scales, FP4 scales)
//     control           the tile queue, or the list of slots, and the remaining barriers
//     resident a        only with a prologue, which leaves a and its scales out of the stages
//     row sources       only with a gathered a: the row that each of the tile's rows comes from
#pragma once

#include "kernels/common/integers.h"
#include "kernels/common/schedule/tile.h"
#include "kernels/sm90/gemm/config.h"
#include "kernels/sm90/slot_list.h"

namespace gemmsmith::sm90 {

constexpr int kMaxConsumerWarps = 12;
constexpr int kTileQueueDepth = 4;

struct Control {
    Tile tiles[kTileQueueDepth];
    u64 tile_full[kTileQueueDepth];
    u64 tile_empty[kTileQueueDepth];
    u64 delivered[kMaxConsumerWarps];
    u64 reduction_buffer_free;
    u64 finished;

    // For tile_counter.cuh.
    u64 tile_wanted;
    u64 position_wanted;
    u64 position_sent;
    u32 position;
    u32 counter_steps;  // 1 once the CTA has joined, and one more for each tile that it has taken

    // For the dequant warpgroup (fp4_dequantizer.cuh).
    u64 pass_read;
    u64 pass_written;
    int exponent_ranges[4][2];
};

// What a prologue leaves of a: its codes, and then for each block of K its scales, ordered as in a stage's header.
//
// The codes have no swizzle, so that they take no more room than a has rows. Each *chunk* of 16 bytes of K holds
// `pitch` rows. A wgmma reads the tile's full height, and what it finds past the last row only reaches results that are
// never stored.
struct ResidentA {
    int pitch = 0;  // odd, so that the eight chunks of a row's block lie in different banks
    int blocks = 0;

    [[nodiscard]] constexpr int code_offset(int row, int chunk) const { return 16 * (chunk * pitch + row); }
    [[nodiscard]] constexpr int scale_offset(const Tiling& tiling, int block) const {
        return code_offset(tiling.width, blocks * (kBlockBytes / 16)) + 4 * tiling.width * block;
    }
    [[nodiscard]] constexpr int bytes(const Tiling& tiling) const {
        return pitch == 0 ? 0 : scale_offset(tiling, blocks);
    }
};

// At the end of each step's scales, for the lanes that have no scale to unpack (step_scale_loader.cuh).
constexpr int kSpareScaleBytes = 16;

// Offsets within a stage's tiles (a, b) and within its header (the rest), and the sizes of both.
struct StageLayout {
    int a;
    int b;
    int tile_bytes;
    int full = 0;
    int empty = 8;
    int b_scales = 16;
    int ready = 24;  // see StageRing. A dequantised b has one scale, which leaves room for this barrier
    int a_scales;
    int fp4_scales;
    int header_bytes;
    int step_bytes = 0;  // from the scales of one step of 32 to those of the next (step_scale_loader.cuh)

    constexpr explicit StageLayout(const GemmConfig& config)
        : a(config.tiling.swap_ab() ? config.tiling.n() * config.b_row_bytes() : 0),
          b(config.tiling.swap_ab() ? 0 : config.tiling.m() * kBlockBytes),
          tile_bytes(a + b + (config.has_prologue() ? 0 : config.tiling.right_rows() * kBlockBytes)),
          a_scales(b_scales + round_up(4 * config.segments(), 16)),
          fp4_scales(a_scales + (config.has_prologue() ? 0 : 4 * config.tiling.m())),
          header_bytes(config.scaled() ? fp4_scales : b_scales) {
        if (config.fp4()) {
            header_bytes += config.tiling.n() * (config.b.has_packed_scales() ? 4 : 16);
        }
        if (config.has_step_scales()) {
            a_scales = 32;
            b_scales = a_scales + 4 * config.tiling.m();
            step_bytes = 4 * config.tiling.m() + round_up(4 * config.segments(), 16) + kSpareScaleBytes;
            header_bytes = a_scales + 4 * step_bytes;
        }
    }
};

// Where a row's step of 32 elements lies in a tile of FP4, which has the 64-byte swizzle.
constexpr int fp4_chunk_offset(int row, int step) {
    return row * kFp4RowBytes + 16 * (step ^ (row >> 1 & 3));
}

constexpr int store_buffer_bytes(const GemmConfig& config) {
    if (config.has_slots()) {
        return 0;
    }
    return config.tiling.swap_ab() ? kWarpRows * 16 * 2 : kWarpRows * kBlockBytes;
}

constexpr int reordered_tile_bytes(const GemmConfig& config) {
    return config.folds_in_registers() ? round_up(config.tiling.m(), 16) * kBlockBytes : 0;
}

constexpr int reduction_slot_bytes(const GemmConfig& config) {
    return kWarpRows * config.epi_tile_width() * 4;
}

// A symmetric GEMM never splits K, so it transposes its mirrored tiles in the reduction buffer's place.
constexpr int mirror_bytes(const GemmConfig& config) {
    const int buffers = config.schedule == Schedule::kSymmetric ? config.tiling.consumer_warps() : 0;
    return buffers * store_buffer_bytes(config.mirrored());
}

// The CTAs of a split own the tile's epilogue subtiles round-robin. For each one that it owns, a CTA has a slot for
// every other CTA's partial result.
constexpr int reduction_buffer_bytes(const GemmConfig& config, int split_k) {
    if (config.has_slots()) {
        return 0;
    }
    const int epi_tiles = config.tiling.consumer_warps() * config.epi_tiles_per_warp();
    return ceil_div(epi_tiles, split_k) * (split_k - 1) * reduction_slot_bytes(config);
}

// What the planner chooses about shared memory.
struct Buffering {
    int stages = 2;
    int store_buffers = 1;                 // of each warp: 1, 2 or 4
    bool reduction_aliases_tiles = false;  // saves space, but costs a cluster-wide barrier after the mainloop
};

struct SharedLayout {
    Buffering buffering;
    int staging = 0;
    int reordered = 0;
    int reduction_buffer = 0;
    int headers = 0;
    int control = 0;
    int resident_a = 0;
    int row_sources = 0;
    int bytes = 0;
};

// `summed_slots` is how many slots' results a CTA may have to add up. They lie in the reduction buffer's place.
constexpr SharedLayout lay_out(const GemmConfig& config, const Buffering& buffering, int split_k,
                               const ResidentA& resident = {}, int summed_slots = 0) {
    const StageLayout stage(config);
    const int reduction_buffer =
        reduction_buffer_bytes(config, split_k) + mirror_bytes(config) + summed_slots * kSlotResultBytes;
    const int tiles = buffering.stages * stage.tile_bytes;
    SharedLayout layout{.buffering = buffering};
    layout.staging = buffering.reduction_aliases_tiles ? larger(tiles, round_up(reduction_buffer, 1024)) : tiles;
    layout.reordered =
        layout.staging + config.tiling.consumer_warps() * buffering.store_buffers * store_buffer_bytes(config);
    const int buffers_end = layout.reordered + 2 * config.tiling.warpgroups * reordered_tile_bytes(config);
    layout.reduction_buffer = buffering.reduction_aliases_tiles ? 0 : buffers_end;
    layout.headers = buffering.reduction_aliases_tiles ? buffers_end : buffers_end + reduction_buffer;
    layout.control = layout.headers + buffering.stages * stage.header_bytes;
    const int control_end = layout.control + static_cast<int>(config.has_slots() ? sizeof(SlotList) : sizeof(Control));
    layout.resident_a = config.loads_a_by_tma() ? control_end : round_up(control_end, kBlockBytes);
    layout.row_sources = layout.resident_a + resident.bytes(config.tiling);
    layout.bytes = layout.row_sources + (config.a_gathered ? 4 * config.tiling.m() : 0);
    return layout;
}

}  // namespace gemmsmith::sm90
