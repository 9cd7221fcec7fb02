// Reads and writes a lane's stretch of a row, for the small kernels of an expert layer.
#pragma once

#include "kernels/generic/moe/params.h"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/quantize.cuh"

namespace gemmsmith::generic::moe {

constexpr int kVectorBytes = 16;

DEVICE_INLINE int first_of_warp() {
    return static_cast<int>(blockIdx.x) * (kMoeThreads / 32) + warp_index();
}

DEVICE_INLINE int warps_in_grid() {
    return static_cast<int>(gridDim.x) * (kMoeThreads / 32);
}

// The warps take stretches of kWarpColumns in turn. Calls visit(row, the warp's first column).
template <typename Visit>
DEVICE_INLINE void visit_stretches(int rows, int columns, const Visit& visit) {
    const int across = ceil_div(columns, kWarpColumns);
    const int row_step = warps_in_grid() / across;
    const int step = warps_in_grid() % across;
    i64 row = first_of_warp() / across;
    int stretch = first_of_warp() % across;
#pragma unroll 1
    while (row < rows) {
        visit(static_cast<int>(row), stretch * kWarpColumns);
        stretch += step;
        row += row_step + (stretch >= across ? 1 : 0);
        stretch -= stretch >= across ? across : 0;
    }
}

// For rows that are misaligned or strided, and for their ends.
template <int kBytes>
__device__ __noinline__ uint4 load_elements(const u8* from, i64 stride, int count) {
    constexpr int kPerWord = 4 / kBytes;
    u32 words[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kPerWord; ++i) {
        if (i < count) {
            const u32 bits = kBytes == 1 ? ptx::load_global_8(from)
                                         : ptx::load_bits(from, kBytes == 2 ? DType::kBF16 : DType::kFP32);
            words[i / kPerWord] |= bits << 8 * kBytes * (i % kPerWord);
        }
        from += stride;
    }
    return {words[0], words[1], words[2], words[3]};
}

// 16 bytes of a row from a column that is a multiple of their elements. Those past the first `count` are zeros.
template <int kBytes>
DEVICE_INLINE uint4 load_vector(const MatrixView& matrix, int row, int column, int count) {
    if (matrix.has_vectors && count >= kVectorBytes / kBytes) [[likely]] {
        return ptx::load_global_128(matrix.data + row * matrix.row_stride + i64{column} * kBytes);
    }
    return count > 0 ? load_elements<kBytes>(matrix.at(row, column), matrix.column_stride, count) : uint4{};
}

template <DType kType>
DEVICE_INLINE void widen(uint4 vector, float* values) {
    const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        if constexpr (kType == DType::kFP32) {
            values[i] = __uint_as_float(words[i]);
        } else {
            values[2 * i] = __uint_as_float(words[i] << 16);
            values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000);
        }
    }
}

DEVICE_INLINE uint4 narrow(const float* values) {
    const auto pack = [&](int i) { return ptx::pack_pair<DType::kBF16>(values[i], values[i + 1]); };
    return {pack(0), pack(2), pack(4), pack(6)};
}

// kLaneColumns activations, as they are stored.
struct LaneActivations {
    uint4 vectors[2];  // the second only for BF16
    float scale;
};

// The whole warp calls it, with zeros past the row's end.
DEVICE_INLINE LaneActivations encode(const float (&values)[kLaneColumns], const Activations& target) {
    if (!target.is_quantised()) {
        return {{narrow(values), narrow(values + 8)}, 0};
    }
    u32 codes[kLaneColumns / 4];
    const float scale = target.block == kScaleBlock
                            ? ptx::quantize_block<kScaleBlock / kLaneColumns>(values, codes, target.ue8m0)
                            : ptx::quantize_block<kMxScaleBlock / kLaneColumns>(values, codes, target.ue8m0);
    return {{{codes[0], codes[1], codes[2], codes[3]}}, scale};
}

DEVICE_INLINE int block_of(const Activations& activations, int column) {
    return activations.block == kScaleBlock ? column / kScaleBlock : column / kMxScaleBlock;
}

// Into scratch, whose rows are padded.
DEVICE_INLINE void store(const LaneActivations& lane, const Activations& target, int row, int column) {
    if (column >= target.columns) {
        return;
    }
    u8* to = target.values.at(row, column);
    ptx::store_global_128(to, lane.vectors[0]);
    if (!target.is_quantised()) {
        ptx::store_global_128(to + kVectorBytes, lane.vectors[1]);
    } else if ((column & (target.block - 1)) == 0) {
        ptx::store_element<DType::kFP32>(target.scales.at(row, block_of(target, column)), lane.scale);
    }
}

}  // namespace gemmsmith::generic::moe
