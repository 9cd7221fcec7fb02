// Lays out the matrices of a layer in one workspace, before that is allocated.
#pragma once

#include <cstddef>

#include "core/problems/gemm.h"
#include "kernels/generic/moe/params.h"

namespace gemmsmith::dispatch {

// A matrix with a place in the workspace. It has no address before the workspace is allocated.
struct Buffer {
    Matrix matrix;
    i64 offset = -1;  // negative when absent

    [[nodiscard]] bool is_present() const { return offset >= 0; }

    [[nodiscard]] Matrix in(std::byte* workspace) const {
        Matrix placed = matrix;
        placed.data = workspace != nullptr && is_present() ? workspace + offset : nullptr;
        return placed;
    }
};

// Operand a of a GEMM.
struct OperandBuffer {
    Buffer values;
    Buffer scales;
    OperandFormat format;

    [[nodiscard]] Operand in(std::byte* workspace) const {
        return {values.in(workspace), scales.in(workspace), format};
    }
};

// Places buffers one after another.
struct Arena {
    static constexpr int kBufferAlignment = 256;
    static constexpr int kCacheLineColumns = 128;  // rows that start on a cache line are read in fewer requests
    static constexpr int kFloatsPerSector = 8;

    i64 bytes = 0;

    Buffer take(i64 elements, const Matrix& matrix = {}) {
        const Buffer buffer{matrix, bytes};
        bytes += round_up(elements * bytes_of(matrix.dtype), kBufferAlignment);
        return buffer;
    }

    Buffer take_rows(i64 rows, i64 columns, DType type) {
        const i64 pitch = round_up(columns, columns < kCacheLineColumns ? kLaneColumns : kCacheLineColumns);
        return take(rows * pitch, {.dtype = type, .row_stride = pitch, .column_stride = 1});
    }

    // E4M3 with scales for each row, which lie column by column, as a GEMM reads them fastest. They are packed only if
    // they fill their words, so that no byte is left unwritten.
    OperandBuffer take_quantised(i64 rows, i64 columns, const OperandFormat& format = kFp8Rows) {
        const i64 pitch = round_up(rows, kFloatsPerSector);
        const bool packs = format.has_packed_scales() && columns % (i64{kScalesPerWord} * format.block_k) == 0;
        const Matrix scales{.dtype = packs ? DType::kInt32 : DType::kFP32, .row_stride = 1, .column_stride = pitch};
        return {.values = take_rows(rows, columns, DType::kE4M3),
                .scales = take(pitch * ceil_div(columns, format.block_k) / (packs ? kScalesPerWord : 1), scales),
                .format = packs ? format : format.with_scale(ScaleType::kFP32)};
    }
};

}  // namespace gemmsmith::dispatch
