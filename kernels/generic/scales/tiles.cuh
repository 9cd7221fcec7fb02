// Copies FP32 scales to an MN-major matrix, or packs them into one. A CTA reads a tile along the source's contiguous
// dimension, transposes it in shared memory, and writes it down the target's columns.
#pragma once

#include "kernels/generic/scales/params.h"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/lanes.cuh"

namespace gemmsmith::generic {

constexpr int kReadsPerThread = ScaleTile::kElements / kScaleThreads;

// Where a tile starts in the source.
struct TileCorner {
    int group;
    int row;
    int column;
};

// Elements past the source's edge read as zero, which packs to a zero byte.
DEVICE_INLINE void read_tile(const ScaleCopy& copy, const ScaleWalk& walk, const TileCorner& corner,
                             u32 (&values)[kReadsPerThread]) {
    const MatrixView& source = copy.source;
    const int steps = walk.steps_within(copy.rows - corner.row, copy.source_columns - corner.column);
    const i64 stride = walk.stride(source.row_stride, source.column_stride);
    const u8* from = source.at(corner.group, corner.row + walk.row, corner.column + walk.column);
#pragma unroll
    for (int step = 0; step < kReadsPerThread; ++step) {
        values[step] = step < steps ? ptx::load_global_32(from) : 0;
        from += stride;
    }
}

// `cleared` marks the tile's rows that pack to zero.
template <bool kPacks>
DEVICE_INLINE void write_tile(const ScaleCopy& copy, const ScaleTile& tile, const TileCorner& corner, const u32* staged,
                              const bool* cleared) {
    constexpr int kMergedBits = kPacks ? ScaleTile::kLeastColumnBits : 0;  // of the columns that make one result
    const MatrixView& target = copy.target;
    const ScaleWalk walk = tile.down(static_cast<int>(threadIdx.x), tile.column_bits - kMergedBits);
    const int first_column = corner.column >> kMergedBits;
    const int steps = smaller(walk.steps_within(copy.rows - corner.row, copy.target_columns - first_column),
                              kReadsPerThread >> kMergedBits);
    const int pitch = tile.pitch() << kMergedBits;
    const u32* from = staged + walk.column * pitch + walk.row;
    u8* to = target.at(corner.group, corner.row + walk.row, first_column + walk.column);
#pragma unroll 4
    for (int step = 0; step < steps; ++step) {
        u32 result = 0;
        if constexpr (kPacks) {
#pragma unroll
            for (int place = 0; place < kScalesPerWord; ++place) {
                result |= packed_scale(from[place * tile.pitch()], place);
            }
            result = cleared[walk.row + step * walk.stride(1, 0)] ? 0 : result;
        } else {
            result = *from;
        }
        *reinterpret_cast<u32*>(to) = result;
        from += walk.stride(1, pitch);
        to += walk.stride(target.row_stride, target.column_stride);
    }
}

template <bool kPacks>
DEVICE_INLINE void convert_tile(const ScaleConversion& conversion, const ScaleTile& tile, const TileCorner& corner) {
    __shared__ u32 staged[ScaleTile::kPaddedElements];
    __shared__ bool cleared[kPacks ? ScaleTile::kMostRows : 1];
    const ScaleCopy& copy = conversion.copy;
    const int thread = static_cast<int>(threadIdx.x);
    const ScaleWalk walk = tile.reading(thread);

    u32 values[kReadsPerThread];
    read_tile(copy, walk, corner, values);
    __syncthreads();  // the previous tile has left shared memory
    if constexpr (kPacks) {
#pragma unroll 1
        for (int row = thread; row < tile.rows(); row += kScaleThreads) {
            cleared[row] = conversion.clears_gaps && !conversion.row_ends.holds<WarpLanes>(corner.row + row, copy.rows);
        }
    }
#pragma unroll
    for (int step = 0; step < kReadsPerThread; ++step) {
        staged[walk.column * tile.pitch() + walk.row + step * walk.stride(1, tile.pitch())] = values[step];
    }
    __syncthreads();
    write_tile<kPacks>(copy, tile, corner, staged, cleared);
}

// A grid-stride loop over the tiles of all groups.
template <bool kPacks>
DEVICE_INLINE void convert_scales(const StepParams<TiledConversion>& params) {
    const ScaleCopy& copy = params.step.conversion.copy;
    const ScaleTile& tile = params.step.tile;
    const int across = ceil_div(copy.source_columns, tile.columns());
    const int down = ceil_div(copy.rows, tile.rows());
    const i64 tiles = tile.count(copy);
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    for (i64 index = blockIdx.x; index < tiles; index += gridDim.x) {
        const i64 tile_row = index / across;
        convert_tile<kPacks>(params.step.conversion, tile,
                             {.group = static_cast<int>(tile_row / down),
                              .row = static_cast<int>(tile_row % down) * tile.rows(),
                              .column = static_cast<int>(index % across) * tile.columns()});
    }
}

}  // namespace gemmsmith::generic
