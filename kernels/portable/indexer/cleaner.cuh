// Writes -inf outside the windows.
#pragma once

#include "kernels/portable/indexer/bounds.cuh"
#include "kernels/ptx/convert.cuh"

namespace gemmsmith::portable::indexer {

template <DType kType>
DEVICE_INLINE void clean_columns(u8* row, int first, int end) {
    constexpr int kBytes = bytes_of(kType);
    constexpr int kVector = 16 / kBytes;
    constexpr u32 kMinusInfinity = 0xff800000;
    constexpr u32 kWord = kBytes == 4 ? kMinusInfinity : kMinusInfinity | kMinusInfinity >> 16;
    if (first >= end) {
        return;
    }
    u8* start = row + i64{first} * kBytes;
    const int count = end - first;
    const int head = smaller(count, static_cast<int>(-reinterpret_cast<u64>(start) % 16) / kBytes);
    const int tail = count - (count - head) % kVector;
#pragma unroll 4
    for (int i = head + lane_index() * kVector; i < tail; i += 32 * kVector) {
        ptx::store_global_128(start + i * kBytes, {kWord, kWord, kWord, kWord});
    }
    const int element = lane_index() < head ? lane_index() : tail + lane_index() - head;
    ptx::store_element_if<kType>(element < count, start + element * kBytes, __uint_as_float(kMinusInfinity));
}

// Rows are cut into segments, so that a few long rows still keep every cleaning warp of the grid busy.
template <DType kType>
DEVICE_INLINE void clean(const IndexerCall& params, int cleaner, int cleaners) {
    constexpr int kSegmentColumns = 8192;
    const Windows& windows = params.windows;
    const LogitParams& logits = params.logits;
    const u32 segments = ceil_div<u32>(logits.columns, kSegmentColumns);
    const u32 rows = windows.requests * windows.tokens;
    u32 row = 0;
    u32 segment = cleaner;
#pragma unroll 1
    while (true) {
        row += segment / segments;
        segment %= segments;
        if (row >= rows) {
            return;
        }
        const int query = static_cast<int>(row);
        const Span window = window_of(windows, query / windows.tokens, query % windows.tokens, GlobalLoad<>{});
        const int first = static_cast<int>(segment) * kSegmentColumns;
        const int end = first + smaller(kSegmentColumns, logits.columns - first);
        u8* data = logits.data + query * logits.stride;
        clean_columns<kType>(data, first, smaller(end, window.first));
        clean_columns<kType>(data, larger(first, window.first + window.length), end);
        segment += cleaners;
    }
}

}  // namespace gemmsmith::portable::indexer
