// A GEMM block's shared memory. The host sizes the launch from this file and the kernel addresses by it.
//
//     tiles     stages x (left tile, right tile)           1024-byte aligned, for the swizzle
//     staging   consumer warps x store buffers             likewise
//     reordered two copies of a's tile for each warpgroup   likewise; only for fp4_folding_loop.cuh
//     inbox     partial sums from the cluster's other blocks; it may lie over the tiles
//     headers   stages x (full, empty, b's scales, a's scales, the scales of FP4)
//     control   the tile queue and the remaining barriers
#pragma once

#include "kernels/common/gemm_config.h"
#include "kernels/common/integers.h"
#include "kernels/common/tile.h"

namespace gemmsmith {

constexpr int kMaxConsumerWarps = 12;
constexpr int kTileQueueDepth = 4;

struct Control {
    Tile tiles[kTileQueueDepth];
    u64 tile_full[kTileQueueDepth];
    u64 tile_empty[kTileQueueDepth];
    u64 delivered[kMaxConsumerWarps];
    u64 inbox_free;
    u64 finished;

    // For the expander of FP4.
    u64 pass_read;
    u64 pass_written;
    int exponent_ranges[4][2];
};

// Offsets within a stage, and sizes.
struct StageLayout {
    int a;
    int b;
    int tile_bytes;
    int full = 0;
    int empty = 8;
    int b_scales = 16;
    int expanded = 24;  // with an expander, b has one scale, which leaves room for this barrier
    int a_scales;
    int fp4_scales;
    int header_bytes;

    constexpr explicit StageLayout(const GemmConfig& config)
        : a(config.tiling.skinny() ? config.tiling.n() * config.b_row_bytes() : 0),
          b(config.tiling.skinny() ? 0 : config.tiling.m() * kBlockBytes),
          tile_bytes(a + b + config.tiling.right_rows() * kBlockBytes),
          a_scales(b_scales + round_up(4 * config.segments(), 16)),
          fp4_scales(a_scales + 4 * config.tiling.m()),
          header_bytes(config.scaled() ? fp4_scales : b_scales) {
        if (config.fp4()) {
            header_bytes += config.tiling.n() * (config.b_packed_scales ? 4 : 16);
        }
    }
};

// Where a step of 32 along K lies in a tile of FP4, which has the 64-byte swizzle.
constexpr int fp4_chunk_offset(int row, int step) {
    return row * kFp4RowBytes + 16 * (step ^ (row >> 1 & 3));
}

constexpr int store_buffer_bytes(const GemmConfig& config) {
    return config.tiling.skinny() ? kWarpRows * 16 * 2 : kWarpRows * kBlockBytes;
}

constexpr int reordered_tile_bytes(const GemmConfig& config) {
    return config.folds_in_registers() ? round_up(config.tiling.m(), 16) * kBlockBytes : 0;
}

constexpr int inbox_slot_bytes(const GemmConfig& config) {
    return kWarpRows * config.slab_width() * 4;
}

// A symmetric product never splits K, and turns its mirrored tiles over in the inbox's place.
constexpr int mirror_bytes(const GemmConfig& config) {
    const int buffers = config.schedule == Schedule::kSymmetric ? config.tiling.consumer_warps() : 0;
    return buffers * store_buffer_bytes(config.mirrored());
}

// The tile's slabs are dealt to the blocks in turn, and a block has a slot for each other block's sum of its slabs.
constexpr int inbox_bytes(const GemmConfig& config, int split) {
    const int slabs = config.tiling.consumer_warps() * config.slabs_per_warp();
    return ceil_div(slabs, split) * (split - 1) * inbox_slot_bytes(config);
}

// What the planner chooses about shared memory.
struct Buffering {
    int stages = 2;
    int store_buffers = 1;          // of each warp: 1, 2 or 4
    bool inbox_over_tiles = false;  // saves space, and costs a round of signals after the main loop
};

struct SharedLayout {
    Buffering buffering;
    int staging = 0;
    int reordered = 0;
    int inbox = 0;
    int headers = 0;
    int control = 0;
    int bytes = 0;
};

constexpr SharedLayout lay_out(const GemmConfig& config, const Buffering& buffering, int split) {
    const StageLayout stage(config);
    const int inbox = inbox_bytes(config, split) + mirror_bytes(config);
    const int tiles = buffering.stages * stage.tile_bytes;
    SharedLayout layout{.buffering = buffering};
    layout.staging = buffering.inbox_over_tiles ? larger(tiles, round_up(inbox, 1024)) : tiles;
    layout.reordered =
        layout.staging + config.tiling.consumer_warps() * buffering.store_buffers * store_buffer_bytes(config);
    const int buffers_end = layout.reordered + 2 * config.tiling.warpgroups * reordered_tile_bytes(config);
    layout.inbox = buffering.inbox_over_tiles ? 0 : buffers_end;
    layout.headers = buffering.inbox_over_tiles ? buffers_end : buffers_end + inbox;
    layout.control = layout.headers + buffering.stages * stage.header_bytes;
    layout.bytes = layout.control + static_cast<int>(sizeof(Control));
    return layout;
}

}  // namespace gemmsmith
