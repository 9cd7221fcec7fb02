// What Hopper's indexer kernel is specialised on, its shared memory and its parameters.
//
// `wgmma` multiplies a tile of 64 keys by a *query group*: every head of 1, 2 or 4 queries. Each lane of a quad gets
// two of every eight columns of the accumulator. The heads are assigned to the columns so that all of a lane's belong
// to one query, and the lane can sum them without shuffles.
#pragma once

#include "kernels/common/fields.h"
#include "kernels/common/indexer/params.h"
#include "kernels/common/indexer/schedule.h"
#include "kernels/common/tensor_map.h"
#include "kernels/sm90/registers.h"

namespace gemmsmith::sm90 {

enum class KeySource : unsigned char {
    kFlat,
    kPages,       // aligned to 16 bytes, and a multiple of 8 keys each, so TMA can load them
    kSmallPages,  // any others, which are copied a word at a time
};

struct IndexerTiling {
    int warpgroups = 2;
    bool splits_keys = false;  // warpgroups share one query group and alternate key tiles, or each has a group
    int lanes = 1;             // of a quad that share a query's heads: 1, 2 or 4
    int max_ctas_per_sm = 1;   // with 2, the next kernel can set up while this one runs
    GEMMSMITH_FIELDS(warpgroups, splits_keys, lanes, max_ctas_per_sm)

    constexpr bool operator==(const IndexerTiling&) const = default;

    [[nodiscard]] constexpr int group_queries() const { return 4 / lanes; }
    [[nodiscard]] constexpr int groups() const { return splits_keys ? 1 : warpgroups; }
    [[nodiscard]] constexpr int cta_queries() const { return groups() * group_queries(); }
    [[nodiscard]] constexpr int key_splits() const { return splits_keys ? warpgroups : 1; }
    [[nodiscard]] constexpr int consumer_warps() const { return 4 * warpgroups; }
    [[nodiscard]] constexpr int threads() const { return 128 * (warpgroups + 1); }
    [[nodiscard]] constexpr RegisterBudget registers() const { return {warpgroups, max_ctas_per_sm}; }

    // The head of a lane's weight `index`. `quad` is the lane's index in its quad, and its query is quad / lanes.
    [[nodiscard]] constexpr int head_of(int quad, int index) const {
        return (index / 2 * lanes + quad % lanes) * 2 + index % 2;
    }
};

struct IndexerConfig {
    IndexerTiling tiling;
    KeySource source = KeySource::kFlat;
    DType logits = DType::kFP32;
    int lane_heads = 8;  // the heads that a lane sums, a multiple of 8. Those that do not exist are zeros
    int steps = 1;       // wgmmas for a tile, each of 32 elements of a head
    GEMMSMITH_FIELDS(tiling, source, logits, lane_heads, steps)

    constexpr bool operator==(const IndexerConfig&) const = default;

    [[nodiscard]] constexpr int columns() const { return 4 * lane_heads; }

    // A key or a head lies in shared memory as one or two chunks, each a row of its own swizzled tile.
    [[nodiscard]] constexpr int chunk_bytes() const { return steps > 2 ? 128 : 32 * steps; }
    [[nodiscard]] constexpr int chunks() const { return ceil_div(steps, 4); }
    [[nodiscard]] constexpr int tile_bytes(int rows) const { return rows * chunks() * chunk_bytes(); }

    // Where byte `byte` of row `row` is in a tile of `rows`, before the swizzle.
    [[nodiscard]] constexpr int offset_in_tile(int rows, int row, int byte) const {
        return (byte / chunk_bytes() * rows + row) * chunk_bytes() + byte % chunk_bytes();
    }
    [[nodiscard]] constexpr int swizzled(int offset) const {
        return offset ^ (offset >> 7 & (chunk_bytes() / 16 - 1)) << 4;
    }
};

// What comes with the queries of a segment, apart from their values.
template <int kGroups, int kLaneHeads>
struct alignas(16) QueryHeader {
    float weights[kGroups][kLaneHeads / 4][4][4];  // halved, see add_heads. A lane reads [group][i][its quad] at once
    QueryOutput outputs[kGroups][4];               // for each lane of a quad
    u64 full;
    u64 empty;
    int first_key;
    int tiles;  // 0 after the last segment
};

struct alignas(16) KeyHeader {
    float scales[kTileKeys];
    u64 full;
    u64 empty;
};

// How many query buffers and key stages fit in shared memory.
// The values come first, since the swizzle needs them aligned to 1024 bytes. Headers and control take the rest.
struct IndexerBuffering {
    int query_buffers = 2;
    int stages = 0;
    int bytes = 0;

    constexpr explicit IndexerBuffering(const IndexerConfig& config) {
        constexpr int kSmBytes = 228 * 1024;
        constexpr int kReservedBytes = 1024;  // by the driver, for each CTA
        constexpr int kControlBytes = 256;
        constexpr int kEnoughStages = 6;
        constexpr int kMaxStages = 24;
        const IndexerTiling& tiling = config.tiling;
        const int budget = kSmBytes / tiling.max_ctas_per_sm - kReservedBytes - kControlBytes;
        const int query_bytes =
            tiling.groups() * (config.tile_bytes(config.columns()) + 4 * config.columns() + 64) + 32;
        const int stage_bytes = config.tile_bytes(kTileKeys) + static_cast<int>(sizeof(KeyHeader));
        if (2 * query_bytes + kEnoughStages * stage_bytes > budget) {
            query_buffers = 1;
        }
        // Warpgroups that alternate key tiles keep to their own stages, so none is ever two phases behind a barrier.
        stages = smaller(kMaxStages, (budget - query_buffers * query_bytes) / stage_bytes);
        stages -= stages % tiling.key_splits();
        bytes = query_buffers * query_bytes + stages * stage_bytes + kControlBytes;
    }
};

struct IndexerParams : IndexerCommonParams {
    TensorMap queries;  // [query, head, element], in boxes of eight columns of a query group
    TensorMap keys;     // [page, key, element]; flat keys are one page
    CachePolicy key_policy = CachePolicy::kNormal;
    int early_tiles;  // that each CTA prefetches into L2 before its PDL wait
    int watchdog_ms;
};

}  // namespace gemmsmith::sm90
