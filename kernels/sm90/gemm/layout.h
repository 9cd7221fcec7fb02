// A GEMM CTA's shared memory. The host sizes the launch from this file, and the kernel addresses by it.
//
//     tiles             stages x (left tile, right tile), aligned to 1024 bytes for the swizzle
//     staging           consumer warps x store buffers, aligned likewise
//     reordered         two copies of a's tile for each warpgroup, aligned likewise; only for fp4_folding_loop.cuh
//     reduction buffer  for split-K: the other CTAs' partial results, sent through DSMEM. It may alias the tiles
//     headers           stages x (full barrier, empty barrier, b's scales, a's scales, FP4 scales)
//     control           the tile queue and the remaining barriers
#pragma once

#include "kernels/common/integers.h"
#include "kernels/common/schedule/tile.h"
#include "kernels/sm90/gemm/config.h"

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

    // For the dequant warpgroup (fp4_dequantizer.cuh).
    u64 pass_read;
    u64 pass_written;
    int exponent_ranges[4][2];
};

// Offsets within a stage's tiles (a, b) and within its header (the rest), and the sizes of both.
struct StageLayout {
    int a;
    int b;
    int tile_bytes;
    int full = 0;
    int empty = 8;
    int b_scales = 16;
    int dequantized = 24;  // a dequantised b has one scale, which leaves room for this barrier
    int a_scales;
    int fp4_scales;
    int header_bytes;

    constexpr explicit StageLayout(const GemmConfig& config)
        : a(config.tiling.swap_ab() ? config.tiling.n() * config.b_row_bytes() : 0),
          b(config.tiling.swap_ab() ? 0 : config.tiling.m() * kBlockBytes),
          tile_bytes(a + b + config.tiling.right_rows() * kBlockBytes),
          a_scales(b_scales + round_up(4 * config.segments(), 16)),
          fp4_scales(a_scales + 4 * config.tiling.m()),
          header_bytes(config.scaled() ? fp4_scales : b_scales) {
        if (config.fp4()) {
            header_bytes += config.tiling.n() * (config.b.has_packed_scales() ? 4 : 16);
        }
    }
};

// Where a row's step of 32 elements lies in a tile of FP4, which has the 64-byte swizzle.
constexpr int fp4_chunk_offset(int row, int step) {
    return row * kFp4RowBytes + 16 * (step ^ (row >> 1 & 3));
}

constexpr int store_buffer_bytes(const GemmConfig& config) {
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
    int bytes = 0;
};

constexpr SharedLayout lay_out(const GemmConfig& config, const Buffering& buffering, int split_k) {
    const StageLayout stage(config);
    const int reduction_buffer = reduction_buffer_bytes(config, split_k) + mirror_bytes(config);
    const int tiles = buffering.stages * stage.tile_bytes;
    SharedLayout layout{.buffering = buffering};
    layout.staging = buffering.reduction_aliases_tiles ? larger(tiles, round_up(reduction_buffer, 1024)) : tiles;
    layout.reordered =
        layout.staging + config.tiling.consumer_warps() * buffering.store_buffers * store_buffer_bytes(config);
    const int buffers_end = layout.reordered + 2 * config.tiling.warpgroups * reordered_tile_bytes(config);
    layout.reduction_buffer = buffering.reduction_aliases_tiles ? 0 : buffers_end;
    layout.headers = buffering.reduction_aliases_tiles ? buffers_end : buffers_end + reduction_buffer;
    layout.control = layout.headers + buffering.stages * stage.header_bytes;
    layout.bytes = layout.control + static_cast<int>(sizeof(Control));
    return layout;
}

}  // namespace gemmsmith::sm90
