// Writes -inf to the indexer's logits outside each query's window, for calls that ask for clean logits.
#pragma once

#include "kernels/generic/indexer/work_range.cuh"
#include "kernels/ptx/convert.cuh"

namespace gemmsmith::generic::indexer {

// A whole warp calls it. The columns outside the aligned 16-byte vectors are stored one per lane.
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

// Rows are cut into chunks, so that a few long rows still keep every cleaning warp of the grid busy.
// This warp is number `cleaner` of the grid's `cleaners` cleaning warps.
template <DType kType>
DEVICE_INLINE void clean(const IndexerCommonParams& params, int cleaner, int cleaners) {
    constexpr int kChunkColumns = 8192;
    const Windows& windows = params.windows;
    const LogitParams& logits = params.logits;
    const u32 chunks = ceil_div<u32>(logits.columns, kChunkColumns);
    const u32 rows = windows.requests * windows.tokens;
    u32 row = 0;
    u32 chunk = cleaner;
#pragma unroll 1
    while (true) {
        row += chunk / chunks;
        chunk %= chunks;
        if (row >= rows) {
            return;
        }
        const int query = static_cast<int>(row);
        const Span window = window_of(windows, query / windows.tokens, query % windows.tokens, GlobalLoad<>{});
        const int first = static_cast<int>(chunk) * kChunkColumns;
        const int end = first + smaller(kChunkColumns, logits.columns - first);
        u8* data = logits.data + query * logits.stride;
        clean_columns<kType>(data, first, smaller(end, window.first));
        clean_columns<kType>(data, larger(first, window.first + window.length), end);
        chunk += cleaners;
    }
}

}  // namespace gemmsmith::generic::indexer
