// The parameters that the indexer kernels of all backends share. Strides count bytes.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/indexer/windows.h"

namespace gemmsmith {

// A value for each query and head: the weights, or the scales of MX queries.
struct WeightParams {
    const u8* data;
    i64 query_stride;
    i64 head_stride;
    DType type;
};

// The paged key cache and its page table.
struct PageParams {
    const u8* data;
    i64 stride;
    const u8* table;
    i64 table_request_stride;
    i64 table_entry_stride;
    int count;
    int size;       // keys in a page
    int box_shift;  // a TMA box is 1 << box_shift keys, which divides both a page and a tile
};

struct LogitParams {
    u8* data;
    i64 stride;
    int columns;
    bool compressed;  // these two are as in IndexerProblem
    bool cleans;
};

// Where a query's logits go.
struct alignas(16) QueryOutput {
    u8* logits;  // of key 0, which may lie before the row
    int first;   // key of the query's window
    int length;
};

constexpr QueryOutput output_of(const LogitParams& logits, DType type, int row, Span window) {
    const i64 first_column = logits.compressed ? window.first : 0;
    return {logits.data + (row * logits.stride - first_column * bytes_of(type)), window.first, window.length};
}

struct IndexerCommonParams {
    Windows windows;
    WeightParams weights;
    const u8* key_scales;  // of flat keys
    i64 key_scale_stride;
    PageParams pages;
    LogitParams logits;
    int heads;
    int head_size;
    u64 ctas_reciprocal;  // (2^64 - 1) / CTAs in the grid, to divide by multiplying
    bool pdl_trigger;     // lets the next kernel start early
};

}  // namespace gemmsmith
