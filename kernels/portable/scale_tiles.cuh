// Copies FP32 scales to an MN-major matrix, or packs them into one. A block reads a tile along the source's contiguous
// dimension, turns it in shared memory, and writes it down the target's columns.
#pragma once

#include "kernels/common/scale_params.h"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/lanes.cuh"

namespace gemmsmith::portable {

// What lies past the source's edge is read as zero, which packs to a byte of zero.
template <bool kPacks>
DEVICE_INLINE void convert_tile(const ScaleConversionParams& params, int group, int first_row, int first_column) {
    constexpr int kReads = ScaleTile::kElements / kScaleThreads;
    constexpr int kColumnsPerResult = kPacks ? kScalesPerWord : 1;
    __shared__ u32 staged[ScaleTile::kPaddedElements];
    __shared__ bool cleared[kPacks ? ScaleTile::kMostRows : 1];
    const ScaleConversion& conversion = params.conversion;
    const ScaleCopy& copy = conversion.copy;
    const ScaleTile& tile = params.tile;
    const int thread = static_cast<int>(threadIdx.x);

    u32 values[kReads];
#pragma unroll
    for (int pass = 0; pass < kReads; ++pass) {
        const ScaleTile::Place place = tile.read(pass * kScaleThreads + thread);
        const int row = first_row + place.row;
        const int column = first_column + place.column;
        const bool inside = row < copy.rows && column < copy.source.columns;
        values[pass] = inside ? ptx::load_global_32(copy.source.at(group, row, column)) : 0;
    }
    __syncthreads();  // the tile before has been written out
    if constexpr (kPacks) {
#pragma unroll 1
        for (int row = thread; row < tile.rows(); row += kScaleThreads) {
            cleared[row] = conversion.clears_gaps && !conversion.row_ends.holds<WarpLanes>(first_row + row, copy.rows);
        }
    }
#pragma unroll
    for (int pass = 0; pass < kReads; ++pass) {
        staged[tile.offset(tile.read(pass * kScaleThreads + thread))] = values[pass];
    }
    __syncthreads();

#pragma unroll 4
    for (int pass = 0; pass < kReads / kColumnsPerResult; ++pass) {
        const ScaleTile::Place place = tile.down(pass * kScaleThreads + thread);
        u32 result = 0;
        if constexpr (kPacks) {
#pragma unroll
            for (int i = 0; i < kScalesPerWord; ++i) {
                result |= packed_scale(staged[tile.offset({place.row, place.column * kScalesPerWord + i})], i);
            }
            result = cleared[place.row] ? 0 : result;
        } else {
            result = staged[tile.offset(place)];
        }
        const int row = first_row + place.row;
        const int column = first_column / kColumnsPerResult + place.column;
        if (row < copy.rows && column < copy.target.columns) {
            *copy.target.at(group, row, column) = result;
        }
    }
}

// The groups' tiles form one list, which the blocks take in turn.
template <bool kPacks>
DEVICE_INLINE void convert_scales(const ScaleConversionParams& params) {
    const ScaleCopy& copy = params.conversion.copy;
    const ScaleTile& tile = params.tile;
    const int across = ceil_div(copy.source.columns, tile.columns());
    const int down = ceil_div(copy.rows, tile.rows());
    const i64 tiles = tile.count(copy);
    ptx::follow_previous_kernel(params.invites_next);
    for (i64 index = blockIdx.x; index < tiles; index += gridDim.x) {
        const i64 band = index / across;
        convert_tile<kPacks>(params, static_cast<int>(band / down), static_cast<int>(band % down) * tile.rows(),
                             static_cast<int>(index % across) * tile.columns());
    }
}

}  // namespace gemmsmith::portable
