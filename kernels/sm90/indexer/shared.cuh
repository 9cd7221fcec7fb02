// An indexer CTA's shared memory, and a warp's position in its rings of queries and of keys.
#pragma once

#include "kernels/generic/indexer/work_range.cuh"
#include "kernels/sm90/indexer/config.h"
#include "kernels/sm90/shared_memory.cuh"

namespace gemmsmith::sm90::indexer {

template <const IndexerConfig& config>
struct Shared {
    static constexpr IndexerBuffering kBuffering{config};
    static constexpr int kGroups = config.tiling.groups();

    u8 queries[kBuffering.query_buffers][kGroups][config.tile_bytes(config.columns())];
    u8 keys[kBuffering.stages][config.tile_bytes(kTileKeys)];
    QueryHeader<kGroups, config.lane_heads> query_headers[kBuffering.query_buffers];
    KeyHeader key_headers[kBuffering.stages];
    i64 warp_costs[config.tiling.threads() / 32];
    ListPosition bounds[2];  // of this CTA's range of the list
    u64 finished;

    DEVICE_INLINE static Shared& get() {
        static_assert(sizeof(Shared) <= kBuffering.bytes);
        static_assert(kBuffering.stages >= 2 * config.tiling.key_splits());
        return *reinterpret_cast<Shared*>(shared_memory);
    }
};

template <int kSlots>
struct RingPosition {
    int slot = 0;
    u32 parity = 0;

    DEVICE_INLINE void advance() {
        if (++slot == kSlots) {
            slot = 0;
            parity ^= 1;
        }
    }
};

template <const IndexerConfig& config>
using QueryPosition = RingPosition<IndexerBuffering(config).query_buffers>;

template <const IndexerConfig& config>
using KeyPosition = RingPosition<IndexerBuffering(config).stages>;

// How lengths and page numbers are loaded. The paged kernel also reads them before its PDL wait: see find_work_range.
template <const IndexerConfig& config>
using Load = generic::indexer::GlobalLoad<config.source == KeySource::kPages>;

template <const IndexerConfig& config>
DEVICE_INLINE ItemList<Load<config>> items_of(const IndexerParams& params) {
    return {params.windows, config.tiling.cta_queries()};
}

template <const IndexerConfig& config, typename Visit>
DEVICE_INLINE void for_each_segment(const IndexerParams& params, const Visit& visit) {
    const auto& bounds = Shared<config>::get().bounds;
    items_of<config>(params).for_each_segment(bounds[0], bounds[1], visit);
}

}  // namespace gemmsmith::sm90::indexer
