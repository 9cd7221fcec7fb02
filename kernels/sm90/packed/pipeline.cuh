// The two rings in shared memory through which a CTA's warps meet: the queue of tiles, and the stages.
#pragma once

#include "kernels/generic/watchdog.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/packed/params.h"
#include "kernels/sm90/shared_memory.cuh"

namespace gemmsmith::sm90::packed {

DEVICE_INLINE Control& control_of(const GemmParams& params) {
    return *reinterpret_cast<Control*>(shared_memory + params.layout.control);
}

DEVICE_INLINE Watchdog watchdog_of(const GemmParams& params) {
    return {barrier_at(control_of(params).finished), params.watchdog_ms};
}

// One warp's position in the ring of stages.
template <const Config& config>
class StageRing {
public:
    static constexpr StageLayout kLayout{config};

    DEVICE_INLINE explicit StageRing(const int& bytes) : bytes_(bytes) {}

    // A warp initialises barriers one at a time even with several lanes, so the stages are dealt to the warps.
    DEVICE_INLINE static void init_barriers(int bytes, int producer_arrivals) {
        const int stage = static_cast<int>(threadIdx.x) / 32 + lane_index() * (config.threads() / 32);
        if (const int offset = stage * kLayout.bytes; offset < bytes) {
            ptx::Barrier{shared_base() + offset + kLayout.full}.init(producer_arrivals);
            ptx::Barrier{shared_base() + offset + kLayout.empty}.init(config.tiling.consumer_warps() *
                                                                      config.tiling.paired_ctas());
        }
    }

    [[nodiscard]] DEVICE_INLINE u32 stage() const { return shared_base() + offset_; }
    [[nodiscard]] DEVICE_INLINE ptx::Barrier full() const { return {stage() + kLayout.full}; }
    [[nodiscard]] DEVICE_INLINE ptx::Barrier empty() const { return {stage() + kLayout.empty}; }
    [[nodiscard]] DEVICE_INLINE u32 empty_parity() const { return parity_ ^ 1; }

    DEVICE_INLINE void wait_until_full() const { full().wait(parity_); }
    DEVICE_INLINE void wait_until_empty() const { empty().wait(empty_parity()); }
    // By the consumers, in this round and not the last.
    DEVICE_INLINE void wait_until_released() const { empty().wait(parity_); }

    // For a whole consumer warp. With multicast, lane i releases the stage in CTA i.
    DEVICE_INLINE static void release(u32 stage) {
        if constexpr (config.tiling.paired_ctas() == 1) {
            ptx::Barrier{stage + kLayout.empty}.arrive_once();
        } else {
            ptx::Barrier{ptx::address_in_cta(stage + kLayout.empty, lane_index() % 2)}.arrive_in_cluster_if(
                lane_index() < 2);
        }
    }

    DEVICE_INLINE void advance() {
        offset_ += kLayout.bytes;
        const bool wraps = offset_ == bytes_;
        offset_ = wraps ? 0 : offset_;
        parity_ ^= wraps ? 1 : 0;
    }

private:
    const int& bytes_;  // of all the stages
    int offset_ = 0;
    u32 parity_ = 0;
};

// One warp's position in the queue of tiles. The last is one that does not exist.
class TileQueue {
public:
    DEVICE_INLINE explicit TileQueue(const GemmParams& params) : params_(params) {}

    DEVICE_INLINE void push(const Tile& tile) {
        watchdog_of(params_).wait(empty(), parity() ^ 1);
        if (lane_index() == 0) {
            copy_tile(control_of(params_).tiles[slot()], tile);
        }
        __syncwarp();
        full().arrive_once();
        ++count_;
    }

    [[nodiscard]] DEVICE_INLINE u32 count() const { return count_; }  // of the tiles that have passed

    // Waits for the next tile, which stays in the queue.
    [[nodiscard]] DEVICE_INLINE const Tile& peek() const {
        full().wait(parity());
        return front();
    }
    [[nodiscard]] DEVICE_INLINE const Tile& front() const { return control_of(params_).tiles[slot()]; }

    // For a whole warp.
    DEVICE_INLINE Tile pop() {
        const Tile tile = peek();
        __syncwarp();
        empty().arrive_once();
        ++count_;
        return tile;
    }

    // For a warp of which only one lane runs.
    DEVICE_INLINE Tile pop_alone() {
        const Tile tile = peek();
        empty().arrive_if(true);
        ++count_;
        return tile;
    }

private:
    [[nodiscard]] DEVICE_INLINE u32 slot() const { return count_ % kQueueDepth; }
    [[nodiscard]] DEVICE_INLINE u32 parity() const { return count_ / kQueueDepth % 2; }
    [[nodiscard]] DEVICE_INLINE ptx::Barrier full() const { return barrier_at(control_of(params_).tile_full[slot()]); }
    [[nodiscard]] DEVICE_INLINE ptx::Barrier empty() const {
        return barrier_at(control_of(params_).tile_empty[slot()]);
    }

    const GemmParams& params_;
    u32 count_ = 0;
};

}  // namespace gemmsmith::sm90::packed
