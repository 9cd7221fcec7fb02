// The indexer kernels' parameters. Strides count bytes.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/indexer/windows.h"
#include "kernels/common/tensor_map.h"

namespace gemmsmith {

struct WeightParams {
    const u8* data;
    i64 query_stride;
    i64 head_stride;
    DType type;
};

struct PageParams {
    const u8* data;
    i64 stride;
    const u8* table;
    i64 table_request_stride;
    i64 table_entry_stride;
    int count;
    int size;
    int box_shift;  // a box of the copy engine is 1 << box_shift keys, which divides both a page and a tile
};

struct LogitParams {
    u8* data;
    i64 stride;
    int columns;
    bool compressed;
    bool cleans;
};

// Where a query's logits go.
struct alignas(16) QueryOutput {
    u8* logits;  // of key 0, which may lie before the row
    int first;
    int length;
};

constexpr QueryOutput output_of(const LogitParams& logits, DType type, int row, Span window) {
    const i64 first_column = logits.compressed ? window.first : 0;
    return {logits.data + (row * logits.stride - first_column * bytes_of(type)), window.first, window.length};
}

// What the kernels of every backend get.
struct IndexerCall {
    Windows windows;
    WeightParams weights;
    const u8* key_scales;  // of flat keys
    i64 key_scale_stride;
    PageParams pages;
    LogitParams logits;
    int heads;
    int head_size;
    u64 blocks_reciprocal;  // (2^64 - 1) / the grid's blocks, which divides by a multiplication
    bool pdl_trigger;       // as in GemmParams
};

// Hopper's.
struct IndexerParams : IndexerCall {
    TensorMap queries;  // [query, head, element], in boxes of eight columns of a query group
    TensorMap keys;     // [page, key, element]; flat keys are one page
    CachePolicy key_policy = CachePolicy::kNormal;
    int early_tiles;  // that each block has L2 fetch while the previous kernel runs
    int watchdog_ms;
};

}  // namespace gemmsmith
