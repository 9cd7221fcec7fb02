// Reads and writes a lane's part of a row, for the small kernels of an MoE layer.
#pragma once

#include "kernels/generic/load_strided.cuh"
#include "kernels/generic/moe/params.h"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/quantize.cuh"

namespace gemmsmith::generic::moe {

constexpr int kVectorBytes = 16;

// A grid-stride loop of warps over chunks of kColumns. Calls visit(row, the chunk's first column).
template <int kColumns = kWarpColumns, typename Visit>
DEVICE_INLINE void visit_chunks(int rows, int columns, const Visit& visit) {
    const int warps = static_cast<int>(gridDim.x) * (kMoeThreads / 32);
    const int warp = static_cast<int>(blockIdx.x) * (kMoeThreads / 32) + warp_index();
    const int across = ceil_div(columns, kColumns);
    const int row_step = warps / across;
    const int step = warps % across;
    i64 row = warp / across;
    int chunk = warp % across;
#pragma unroll 1
    while (row < rows) {
        visit(static_cast<int>(row), chunk * kColumns);
        chunk += step;
        row += row_step + (chunk >= across ? 1 : 0);
        chunk -= chunk >= across ? across : 0;
    }
}

// Not inlined, so that the rare path adds no code to the usual one.
template <int kBytes>
__device__ __noinline__ uint4 load_elements(const u8* from, i64 stride, int count) {
    u32 words[4] = {};
    load_strided<kBytes>(words, from, stride, count);
    return {words[0], words[1], words[2], words[3]};
}

// Loads 16 bytes of a row, at a multiple of 16 bytes from its start. Elements from `count` on are zeros.
template <int kBytes>
DEVICE_INLINE uint4 load_vector(const TypedView& matrix, int row, int column, int count) {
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

// Loads eight values of BF16, FP16 or FP32, at a multiple of eight columns. Those from `count` on are zeros.
DEVICE_INLINE void load_eight(const TypedView& matrix, int row, int column, int count, float* values) {
    if (matrix.type == DType::kFP32) {
        widen<DType::kFP32>(load_vector<4>(matrix, row, column, count), values);
        widen<DType::kFP32>(load_vector<4>(matrix, row, column + 4, count - 4), values + 4);
        return;
    }
    const uint4 vector = load_vector<2>(matrix, row, column, count);
    const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        values[i] = ptx::to_float(words[i / 2] >> 16 * (i % 2), matrix.type);
    }
}

DEVICE_INLINE uint4 narrow(const float* values) {
    const auto pack = [&](int i) { return ptx::pack_pair<DType::kBF16>(values[i], values[i + 1]); };
    return {pack(0), pack(2), pack(4), pack(6)};
}

// kLaneColumns activations, in their storage format.
struct LaneActivations {
    uint4 vectors[2];  // the second only for BF16
    float scale;
};

// Converts to the target's format. The whole warp must call it, with zeros past the row's end.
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

// The target is in the workspace, whose padded rows take whole vectors.
DEVICE_INLINE void store_values(const LaneActivations& lane, const Activations& target, int row, int column) {
    if (column < target.columns) {
        u8* to = target.values.at(row, column);
        ptx::store_global_128(to, lane.vectors[0]);
        if (!target.is_quantised()) {
            ptx::store_global_128(to + kVectorBytes, lane.vectors[1]);
        }
    }
}

DEVICE_INLINE void store_scale(const LaneActivations& lane, const Activations& target, int row, int column) {
    if (column < target.columns && target.is_quantised() && (column & (target.block - 1)) == 0) {
        const int block = block_of(target, column);
        if (target.scales.type == DType::kInt32) {
            *target.scale_byte(row, block) = static_cast<u8>(__float_as_uint(lane.scale) >> 23);
        } else {
            ptx::store_element<DType::kFP32>(target.scales.at(row, block), lane.scale);
        }
    }
}

}  // namespace gemmsmith::generic::moe
