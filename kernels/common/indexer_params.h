// The one parameter of every indexer kernel. Strides count bytes.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/tensor_map.h"
#include "kernels/common/windows.h"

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

struct IndexerParams {
    TensorMap queries;  // [query, head, element], in boxes of eight columns of a query group
    TensorMap keys;     // [page, key, element]; flat keys are one page
    Windows windows;
    WeightParams weights;
    const u8* key_scales;  // of flat keys
    i64 key_scale_stride;
    PageParams pages;
    LogitParams logits;
    int heads;
    int head_size;
    u64 blocks_reciprocal;  // (2^64 - 1) / the grid's blocks, which divides by a multiplication
    CachePolicy key_policy = CachePolicy::kNormal;
    bool invites_next;  // as in GemmParams
    int watchdog_ms;
};

}  // namespace gemmsmith
