// What the logits calls of the attention indexer become. For query i and each key j of its window:
//
//     logits[i, j] = key_scale[j] * sum_h weights[i, h] * relu(dot(queries[i, h], key[j]))
//
// MXFP8 and MXFP4 have no `key_scale`. Each head and each key has a word of UE8M0 scales, one for 32 elements.
//
// It has been checked, so a backend trusts it. Only the values behind `windows`, `Pages::table` and
// `SparseKeys::metadata` may be anything.
#pragma once

#include <cstdint>
#include <variant>

#include "core/problems/gemm.h"
#include "kernels/common/indexer/sparse.h"
#include "kernels/common/indexer/windows.h"

namespace gemmsmith {

constexpr int kMaxHeads = 128;
constexpr int kMaxHeadSize = 256;
constexpr int kHeadSizeStep = 16;
constexpr int kMaxMxHeadSize = 4 * kMxScaleBlock;  // what a word of scales covers

// Keys of the queries' type, in one matrix.
struct FlatKeys {
    Matrix values;  // [keys, head_bytes()], column stride 1; data and row stride are positive multiples of 16
    Matrix scales;  // one row of FP32, or for the MX formats of int32
    int count = 0;  // `Windows::keys`, unless the problem is sparse
};

// A page holds `size` keys, and then 4 bytes of scales for each. `Windows::keys` is within what the table covers, and
// is 0 if there are no pages.
struct Pages {
    const void* data = nullptr;  // a multiple of 4, like the stride
    std::int64_t stride = 0;     // in bytes
    int count = 0;
    int size = 1;
    Matrix table;             // int32 [requests, pages of a request]
    bool are_shared = false;  // a hint that neighbouring requests read the same pages
};

// In a sparse problem each query is a request of one token, and its window counts columns of the logits. The metadata
// (kernels/common/indexer/sparse.h) says which key each column stands for. There are keys, in an MX format, and no
// table.
struct SparseKeys {
    Matrix metadata;     // int32 [queries, words], column stride 1
    int block_size = 0;  // 8 or 16, which divides a page; 0 if the problem is not sparse
};

struct IndexerProblem {
    const char* call = "";  // the public function's name, for messages
    Device device;
    int heads = 1;       // from 1 to kMaxHeads
    int head_size = 16;  // a positive multiple of kHeadSizeStep, up to kMaxHeadSize; for MX, see above
    Windows windows;     // requests * tokens is the number of queries, from 1 to kMaxExtent
    // E4M3 or E2M1, with a group for each query and a row for each head. Its column stride is 1, and data and the other
    // strides are positive multiples of 16, whatever the sizes.
    Matrix queries;
    Matrix query_scales;  // int32 [queries, heads], for the MX formats alone
    Matrix weights;       // [queries, heads]; FP32, BF16 or FP16
    std::variant<FlatKeys, Pages> keys;
    SparseKeys sparse;
    Matrix logits;            // [queries, columns], column stride 1; FP32 or BF16
    int columns = 1;          // positive, and no window's keys fall outside them
    bool compressed = false;  // a window's first key goes to column 0; never with `cleans`
    bool cleans = false;      // the columns outside the window get -inf, and are otherwise left alone

    [[nodiscard]] bool is_fp4() const { return queries.dtype == DType::kE2M1; }
    [[nodiscard]] bool is_mx() const { return is_fp4() || query_scales.data != nullptr; }
    [[nodiscard]] bool is_sparse() const { return sparse.block_size > 0; }
    [[nodiscard]] int head_bytes() const { return is_fp4() ? head_size / 2 : head_size; }
};

// What both metadata calls of sparse logits become. There is at least one query.
struct SparseMetadataProblem {
    const char* call = "";
    Device device;
    SparseResolution step;
};

}  // namespace gemmsmith
