// What an indexer kernel is specialised on, and its shared memory.
//
// `wgmma` multiplies a tile of 64 keys by a *query group*: every head of 1, 2 or 4 queries. Each of four neighbouring
// lanes gets two of every eight columns of the result. The heads are dealt to the columns so that a lane's all belong
// to one query, and it can sum them without the other lanes.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/dtype.h"
#include "kernels/common/indexer/params.h"
#include "kernels/common/integers.h"
#include "kernels/sm90/registers.h"

namespace gemmsmith {

constexpr int kTileKeys = 64;

enum class KeySource : unsigned char {
    kFlat,
    kPages,       // aligned to 16 bytes, and a multiple of 8 keys each, so the copy engine can load them
    kSmallPages,  // any others, which are copied a word at a time
};

struct IndexerTiling {
    int warpgroups = 2;
    bool splits_keys = false;  // warpgroups take tiles in turn for one query group, or else each has its own group
    int lanes = 1;             // that share a query's heads: 1, 2 or 4
    int max_ctas_per_sm = 1;   // with 2, the next kernel can set up while this one runs

    constexpr bool operator==(const IndexerTiling&) const = default;

    [[nodiscard]] constexpr int group_queries() const { return 4 / lanes; }
    [[nodiscard]] constexpr int groups() const { return splits_keys ? 1 : warpgroups; }
    [[nodiscard]] constexpr int cta_queries() const { return groups() * group_queries(); }
    [[nodiscard]] constexpr int turns() const { return splits_keys ? warpgroups : 1; }
    [[nodiscard]] constexpr int consumer_warps() const { return 4 * warpgroups; }
    [[nodiscard]] constexpr int threads() const { return 128 * (warpgroups + 1); }
    [[nodiscard]] constexpr RegisterBudget registers() const { return {warpgroups, max_ctas_per_sm}; }

    // The head of a lane's weight `index`. `quad` is the lane's place among its four, and its query is quad / lanes.
    [[nodiscard]] constexpr int head_of(int quad, int index) const {
        return (index / 2 * lanes + quad % lanes) * 2 + index % 2;
    }
};

struct IndexerConfig {
    IndexerTiling tiling;
    KeySource source = KeySource::kFlat;
    DType logits = DType::kFP32;
    int lane_heads = 8;  // that a lane sums, a multiple of 8. Those that do not exist are zeros
    int steps = 1;       // wgmmas for a tile, each of 32 elements of a head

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

// What comes with the queries of a job, apart from their values.
template <int kGroups, int kLaneHeads>
struct alignas(16) QueryHeader {
    float weights[kGroups][kLaneHeads / 4][4][4];  // halved. A lane reads [group][i][its quad] at once
    QueryOutput outputs[kGroups][4];               // for each lane of a quad
    u64 full;
    u64 empty;
    int first_key;
    int tiles;  // 0 after the last job
};

struct alignas(16) KeyHeader {
    float scales[kTileKeys];
    u64 full;
    u64 empty;
};

// The values come first, since the swizzle needs them aligned to 1024 bytes. Headers and control take the rest.
struct IndexerBuffering {
    int query_buffers = 2;
    int stages = 0;
    int bytes = 0;

    constexpr explicit IndexerBuffering(const IndexerConfig& config) {
        constexpr int kSmBytes = 228 * 1024;
        constexpr int kReservedBytes = 1024;  // by the driver, for each block
        constexpr int kControlBytes = 256;
        constexpr int kEnoughStages = 6;
        constexpr int kMostStages = 24;
        const IndexerTiling& tiling = config.tiling;
        const int budget = kSmBytes / tiling.max_ctas_per_sm - kReservedBytes - kControlBytes;
        const int query_bytes =
            tiling.groups() * (config.tile_bytes(config.columns()) + 4 * config.columns() + 64) + 32;
        const int stage_bytes = config.tile_bytes(kTileKeys) + static_cast<int>(sizeof(KeyHeader));
        if (2 * query_bytes + kEnoughStages * stage_bytes > budget) {
            query_buffers = 1;
        }
        // Warpgroups that take turns each keep to their own stages, so none is ever two phases behind a barrier.
        stages = smaller(kMostStages, (budget - query_buffers * query_bytes) / stage_bytes);
        stages -= stages % tiling.turns();
        bytes = query_buffers * query_bytes + stages * stage_bytes + kControlBytes;
    }
};

}  // namespace gemmsmith
