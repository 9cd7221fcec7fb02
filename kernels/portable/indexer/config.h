// What a portable indexer kernel is specialised on, and its shared memory. Everything else is a run-time value.
#pragma once

#include "kernels/common/fields.h"
#include "kernels/common/indexer/params.h"
#include "kernels/common/indexer/schedule.h"

namespace gemmsmith::portable {

constexpr int kWarpTileKeys = 32;  // the keys that a warp holds in its registers
constexpr int kHeadStep = 16;      // the heads that a warp multiplies its keys by at a time

struct IndexerConfig {
    DType values = DType::kE4M3;    // or kE2M1
    DType operands = DType::kE4M3;  // of the mma. FP8 may be widened to FP16. MX formats are scaled into BF16
    int head_size = 128;            // 64, 128 or 256. Smaller heads are padded with zeros
    bool paged = false;
    int sparse_block = 0;  // the keys of a block of sparse logits, or 0
    int warps = 8;
    GEMMSMITH_FIELDS(values, operands, head_size, paged, sparse_block, warps)

    constexpr bool operator==(const IndexerConfig&) const = default;

    [[nodiscard]] constexpr bool is_fp4() const { return values == DType::kE2M1; }
    [[nodiscard]] constexpr bool is_mx() const { return operands == DType::kBF16; }
    [[nodiscard]] constexpr bool is_sparse() const { return sparse_block > 0; }
    // A head or a key takes this many vectors of 16 bytes as it is given, and as an operand.
    [[nodiscard]] constexpr int vectors() const { return head_size / (is_fp4() ? 32 : 16); }
    [[nodiscard]] constexpr int operand_vectors() const { return head_size * bytes_of(operands) / 16; }
    [[nodiscard]] constexpr int widening() const { return operand_vectors() / vectors(); }
    [[nodiscard]] constexpr int threads() const { return 32 * warps; }
};

// Byte offsets in a CTA's shared memory. The pipeline stages' keys come first, since they need the most alignment.
struct IndexerLayout {
    static constexpr int kMaxQueries = 8;
    static constexpr int kMaxWarps = 8;

    struct Control {
        QueryOutput outputs[kMaxQueries];
        i64 warp_costs[kMaxWarps];
        ListPosition bounds[2];
    };

    int queries = 1;  // that a CTA holds at once
    int stages = 1;   // of each warp's key pipeline: 1 or 2
    int heads = 0;    // a multiple of kHeadStep. Those that do not exist are zeros
    int key_scales = 0;
    int operands = 0;  // [query, 8 heads, vector, head], so that ldmatrix reads 512 neighbouring bytes
    int weights = 0;   // [query, head]
    int control = 0;
    int bytes = 0;

    static constexpr IndexerLayout of(const IndexerConfig& config, int heads, int queries, int stages) {
        IndexerLayout layout{.queries = queries, .stages = stages, .heads = round_up(heads, kHeadStep)};
        const int keys = config.warps * stages * kWarpTileKeys;
        layout.key_scales = keys * 16 * config.vectors();
        layout.operands = layout.key_scales + 4 * keys;
        layout.weights = layout.operands + queries * layout.heads * 16 * config.operand_vectors();
        layout.control = layout.weights + queries * layout.heads * 4;
        layout.bytes = layout.control + static_cast<int>(sizeof(Control));
        return layout;
    }
};

// Strides count bytes.
struct IndexerParams : IndexerCommonParams {
    const u8* queries;
    i64 query_stride;
    i64 head_stride;
    WeightParams query_scales;  // of the MX formats
    const u8* keys;             // if they are flat
    i64 key_stride;
    int head_bytes;
    bool pages_in_vectors;  // pages are aligned to 16 bytes, and not just to 4
    DType logit_type;
    IndexerLayout layout;
    const int* metadata;  // of sparse logits
    int metadata_words;   // of each query
    int key_count;        // of flat keys
};

}  // namespace gemmsmith::portable
