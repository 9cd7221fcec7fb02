// Shared memory, and the three rings that connect the warps: of tiles, of operand stages and of accumulators.
#pragma once

#include "kernels/ptx/control.cuh"
#include "kernels/ptx/tcgen05.cuh"
#include "kernels/sm100/gemm/config.h"

namespace gemmsmith::sm100 {

constexpr int kTileQueueDepth = 4;

struct Mbarrier {
    u64 word;

    [[nodiscard]] DEVICE_INLINE ptx::Barrier here() const { return {shared_address(&word)}; }
    // That of the first CTA of a pair, which issues the MMAs for both.
    template <int kCtas>
    [[nodiscard]] DEVICE_INLINE ptx::Barrier in_leader() const {
        return {kCtas == 1 ? shared_address(&word) : ptx::address_in_cta(shared_address(&word), 0)};
    }
};

template <const GemmConfig& config>
struct Shared {
    struct alignas(1024) Tiles {
        u8 b[kTileColumns * kBlockBytes];
        u8 a[config.tiling.loaded_rows() * kBlockBytes];
    };
    // A word for each row: a float in the rows' order, or four UE8M0 bytes in the order of copy_scales_to_tmem.
    struct alignas(128) Scales {
        u32 b[kAtomRows];
        u32 a[config.a_atoms() * kAtomRows];
    };
    struct Stage {
        Mbarrier full;      // the leader's: both CTAs' tiles have landed, and their UE8M0 scales are prepared
        Mbarrier empty;     // the MMAs, or with a promotion the consumers, are done with the stage
        Mbarrier copied;    // the scales have landed
        Mbarrier prepared;  // the FP32 scales are ready for the consumers
    };
    struct Slot {
        Mbarrier full;
        Mbarrier empty;
    };

    Tiles tiles[config.stages()];
    Scales scales[config.scaled() ? config.stages() : 1];
    u32 unit_scales[config.loop == MainLoop::kMixed ? kAtomRows : 4];  // what the tensor cores get for a
    Stage stages[config.stages()];
    Slot accumulators[config.accumulators()];  // the consumers of both CTAs release one in the leader
    Slot queue[kTileQueueDepth];
    Tile queued[kTileQueueDepth];
    Mbarrier finished;  // for the watchdog
    u32 tmem;
};

extern __shared__ __align__(1024) u8 shared_memory[];

template <const GemmConfig& config>
DEVICE_INLINE Shared<config>& shared_of() {
    static_assert(sizeof(Shared<config>) <= kSharedBytes);
    return *reinterpret_cast<Shared<config>*>(shared_memory);
}

// One warp's position in a ring. Every warp keeps counting across tiles.
template <int kSlots>
struct RingPosition {
    int slot = 0;
    u32 parity = 0;

    DEVICE_INLINE void wait_until_filled(const Mbarrier& full) const { full.here().wait(parity); }
    DEVICE_INLINE void wait_until_emptied(const Mbarrier& empty) const { empty.here().wait(parity ^ 1); }

    DEVICE_INLINE void advance() {
        if (++slot == kSlots) {
            slot = 0;
            parity ^= 1;
        }
    }
};

// This CTA's place in its pair, and 0 if it has none.
template <const GemmConfig& config>
DEVICE_INLINE int rank_in_pair() {
    return config.tiling.ctas == 1 ? 0 : ptx::cluster_rank();
}

// Calls body(tile) for each tile that the scheduler queues. Either a whole warp calls it, or one thread.
template <const GemmConfig& config, bool kWholeWarp, typename Body>
DEVICE_INLINE void for_each_tile(const Body& body) {
    Shared<config>& shared = shared_of<config>();
#pragma unroll 1
    for (RingPosition<kTileQueueDepth> at;; at.advance()) {
        at.wait_until_filled(shared.queue[at.slot].full);
        const Tile& queued = shared.queued[at.slot];
        const Tile tile{queued.row, queued.column, queued.group, queued.rows, queued.first_block, queued.blocks};
        if constexpr (kWholeWarp) {
            __syncwarp();
        }
        shared.queue[at.slot].empty.here().arrive_if(!kWholeWarp || lane_index() == 0);
        if (!tile.exists()) {
            return;
        }
        body(tile);
    }
}

// One warp calls it.
template <const GemmConfig& config>
DEVICE_INLINE void init_barriers() {
    constexpr int kCtas = config.tiling.ctas;
    constexpr int kConsumers = config.tiling.consumer_warps();
    const Shared<config>& shared = shared_of<config>();
    const int lane = lane_index();
    static_assert(config.stages() <= 32);
    if (lane < config.stages()) {
        shared.stages[lane].full.here().init(1 + (config.block_scaled() ? kCtas : 0));
        shared.stages[lane].empty.here().init(config.promotes() ? kConsumers : 1);
        if constexpr (config.scaled()) {
            shared.stages[lane].copied.here().init(32);
            shared.stages[lane].prepared.here().init(1);
        }
    }
    if (lane < config.accumulators()) {
        shared.accumulators[lane].full.here().init(1);
        shared.accumulators[lane].empty.here().init(kCtas * kConsumers);
    }
    if (lane < kTileQueueDepth) {
        const int producers = 1 + (rank_in_pair<config>() == 0 ? 1 : 0) + (config.scaled() ? 2 : 0);
        shared.queue[lane].full.here().init(1);
        shared.queue[lane].empty.here().init(kConsumers + producers);
    }
    if (lane == 0) {
        shared.finished.here().init(kConsumers);
    }
    ptx::publish_barriers();
}

}  // namespace gemmsmith::sm100
