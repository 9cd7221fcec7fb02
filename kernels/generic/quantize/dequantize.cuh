// Dequantises FP4. The result has eight times the bytes of the codes, so what counts is its stores: a warp takes a
// tile, and a lane four columns of each row, whose loads are all in flight together.
#pragma once

#include "kernels/common/ue8m0.h"
#include "kernels/generic/quantize/e2m1.h"
#include "kernels/generic/quantize/params.h"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/convert.cuh"

namespace gemmsmith::generic {

DEVICE_INLINE void dequantize_columns(const Dequantization& step, int matrix, int first_row, int column) {
    constexpr int kRows = Dequantization::kTileRows;
    const int rows = step.rows - first_row;
    const bool has_four = column + 2 < step.columns;  // or else two
    const bool has_floats = step.scale_type == DType::kFP32;
    const u8* from = step.codes.at(matrix, first_row, column / 2);
    const u8* scale_from = step.scale_at(matrix, first_row, column);
    u32 bytes[kRows][2] = {};
    u32 scales[kRows] = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row, from += step.codes.row_stride, scale_from += step.scales.row_stride) {
        if (row < rows) {
            bytes[row][0] = ptx::load_global_8(from);
            bytes[row][1] = ptx::load_global_8(has_four ? from + step.codes.column_stride : from);
            scales[row] = has_floats ? ptx::load_global_32(scale_from) : ptx::load_global_8(scale_from);
        }
    }

    u8* to = step.values.at(matrix, first_row, column);
#pragma unroll
    for (int row = 0; row < kRows && row < rows; ++row, to += step.values.row_stride) {
        const float scale = __uint_as_float(has_floats ? scales[row] : unpacked_scale(scales[row], 0));
        const auto bits = [&](int i) { return __float_as_uint(value_of_e2m1(bytes[row][i / 2] >> i % 2 * 4) * scale); };
        if (has_four && step.values.has_vectors) {
            ptx::store_global_128(to, {bits(0), bits(1), bits(2), bits(3)});
        } else {
            unrolled<4>([&](auto i) {
                ptx::store_element_if<DType::kFP32>(i < 2 || has_four, to + 4 * i, __uint_as_float(bits(i)));
            });
        }
    }
}

DEVICE_INLINE void dequantize(const StepParams<Dequantization>& params) {
    constexpr int kWarps = Dequantization::kThreads / 32;
    const Dequantization& step = params.step;
    const u32 across = step.tiles_across();
    const u32 down = step.tiles_down();
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
#pragma unroll 1
    for (u32 tile = blockIdx.x * kWarps + threadIdx.x / 32; tile < step.tiles(); tile += gridDim.x * kWarps) {
        const int column = static_cast<int>(tile % across) * kQuantizeTile + 4 * lane_index();
        if (column < step.columns) {
            dequantize_columns(step, static_cast<int>(tile / across / down),
                               static_cast<int>(tile / across % down) * Dequantization::kTileRows, column);
        }
    }
}

}  // namespace gemmsmith::generic
