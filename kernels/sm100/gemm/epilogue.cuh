// Stores a tile straight from the consumers' registers. Each store of a warp covers 32 neighbours in a row of d, so d
// may have any alignment, and a thread needs one bias.
#pragma once

#include "kernels/generic/padding.cuh"
#include "kernels/ptx/convert.cuh"
#include "kernels/sm100/gemm/main_loop.cuh"

namespace gemmsmith::sm100 {

constexpr int kStoredRows = 16;  // at a time, so that their loads of c overlap

template <DType kType>
DEVICE_INLINE void store_run(const OutputParams& output, float (&values)[kStoredRows], int rows, const u8* c, u8* d) {
    if (output.c != nullptr) {
        u32 addends[kStoredRows];
#pragma unroll
        for (int i = 0; i < kStoredRows; ++i) {
            addends[i] = ptx::load_bits(c, kType);
            c += i + 1 < rows ? output.c_stride : 0;
        }
#pragma unroll
        for (int i = 0; i < kStoredRows; ++i) {
            values[i] = with_residual(values[i], ptx::to_float(addends[i], kType), output.beta);
        }
    }
#pragma unroll
    for (int i = 0; i < kStoredRows; ++i, d += output.d_stride) {
        ptx::store_element_if<kType>(i < rows, d, values[i]);
    }
}

// Stores the thread's rows up to row `end` of the tile.
template <const GemmConfig& config>
DEVICE_INLINE void store_sums(const GemmParams& params, const Tile& tile, Sums<config>& sums, int end) {
    const OutputParams& output = params.output;
    const int column = tile.column + sums.column;
    if (column >= params.schedule.n) {
        return;
    }
    float bias = 0;
    if (output.bias != nullptr) {
        bias = ptx::to_float(ptx::load_bits(output.bias + column * output.bias_stride, output.bias_type),
                             output.bias_type);
    }
    const i64 bytes = params.d_type == DType::kFP32 ? 4 : 2;
    const u8* c = output.c_row(tile.group, tile.row + sums.row) + column * bytes;
    u8* d = output.d_row(tile.group, tile.row + sums.row) + output.gaps.place(column) * bytes;

    // The loop is not unrolled, since it holds every activation and type. So the sums move up to constant indices.
#pragma unroll 1
    for (int rows = smaller(end - sums.row, Sums<config>::kRows); rows > 0; rows -= kStoredRows) {
        float values[kStoredRows];
        unrolled<kStoredRows>([&](auto i) { values[i] = epilogue_value(sums.values[i], output.alpha, bias); });
#pragma unroll
        for (int i = kStoredRows; i < Sums<config>::kRows; ++i) {
            sums.values[i - kStoredRows] = sums.values[i];
        }
        if (params.activation != Activation::kNone) {
            unrolled<sizeof(kActivations) / sizeof(Activation)>([&](auto index) {
                constexpr Activation kActivation = kActivations[index];
                if (params.activation == kActivation) {
                    unrolled<kStoredRows>([&](auto i) { values[i] = activate(kActivation, values[i]); });
                }
            });
        }
        if (params.d_type == DType::kBF16) {
            store_run<DType::kBF16>(output, values, rows, c, d);
        } else if (params.d_type == DType::kFP16) {
            store_run<DType::kFP16>(output, values, rows, c, d);
        } else {
            store_run<DType::kFP32>(output, values, rows, c, d);
        }
        c += kStoredRows * output.c_stride;
        d += kStoredRows * output.d_stride;
    }
}

// For one warp of each CTA.
DEVICE_INLINE void clear_padding(const GemmParams& params) {
    const int step = params.clears_vectors ? 16 : 2;
    visit_padding_rows(params.schedule, params.group_layout, 0, 1, [&](int row) {
        u8* start = params.output.d_row(0, row);
        const u8* end = start + i64{params.schedule.n} * bytes_of(params.d_type);
#pragma unroll 1
        for (u8* to = start + step * lane_index(); to < end; to += 32 * step) {
            params.clears_vectors ? ptx::store_global_128(to, {0, 0, 0, 0}) : ptx::store_global_16(to, 0);
        }
    });
}

}  // namespace gemmsmith::sm100
