// The two rings in shared memory that connect a CTA's warps: the pipeline of operand stages, and the queue of tiles.
#pragma once

#include "kernels/ptx/control.cuh"
#include "kernels/ptx/convert.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/sm90/gemm/params.h"
#include "kernels/sm90/shared_memory.cuh"

namespace gemmsmith::sm90 {

DEVICE_INLINE Control& control_of(const GemmParams& params) {
    return *reinterpret_cast<Control*>(shared_memory + params.layout.control);
}

// Where a column of the GEMM goes in d. One past the GEMM's last column lands past d's last.
template <const GemmConfig& config>
DEVICE_INLINE int column_of_d(const GemmParams& params, int column) {
    if constexpr (config.epilogue.has_gaps) {
        return params.output.gaps.place(smaller(column, params.schedule.n));
    } else {
        return column;
    }
}

// What the epilogue multiplies a column's accumulators by. A column past the GEMM's last gets the factor of that one.
template <const GemmConfig& config>
DEVICE_INLINE float column_factor(const GemmParams& params, int group, int column) {
    if constexpr (config.has_column_scale()) {
        const u8* scale = params.b_scales.at(group, smaller(column, params.schedule.n - 1), 0);
        return params.output.alpha * __uint_as_float(ptx::load_global_32(scale));
    } else {
        return params.output.alpha;
    }
}

// One warp's position in the ring of stages. A stage's `full` barrier completes when its tiles and scales have landed.
// Its `empty` barrier completes when every consumer warp has released it, in both CTAs if they multicast.
template <const GemmConfig& config>
class StageRing {
public:
    static constexpr StageLayout kLayout{config};

    // `first_tiles` is what tiles() gives for the first stage.
    DEVICE_INLINE explicit StageRing(const GemmParams& params, u32 first_tiles = shared_base() / 16)
        : first_tiles_(first_tiles),
          first_header_(shared_base() + params.layout.headers),
          end_header_(shared_base() + params.layout.control),
          tiles_(first_tiles_),
          header_(first_header_) {}

    // The stage's address in units of 16 bytes, as a wgmma descriptor counts it.
    [[nodiscard]] DEVICE_INLINE u32 tiles() const { return tiles_; }
    [[nodiscard]] DEVICE_INLINE u32 header() const { return header_; }
    [[nodiscard]] DEVICE_INLINE ptx::Barrier full() const { return {header_ + kLayout.full}; }
    [[nodiscard]] DEVICE_INLINE ptx::Barrier empty() const { return {header_ + kLayout.empty}; }
    // The barrier that the consumers wait on. It differs from `full` where other warps have work on a full stage first.
    [[nodiscard]] DEVICE_INLINE ptx::Barrier ready() const {
        return {header_ + (config.finishing_warps() > 0 ? kLayout.ready : kLayout.full)};
    }
    // Completes when scales that must still be unpacked have landed (step_scale_loader.cuh).
    [[nodiscard]] DEVICE_INLINE ptx::Barrier copied() const { return {header_ + kLayout.ready}; }
    [[nodiscard]] DEVICE_INLINE u32 parity() const { return parity_; }

    DEVICE_INLINE void wait_until_empty() const { empty().wait(parity_ ^ 1); }

    // The ring keeps addresses and not an index, so that no multiplication stands between a wait and the first wgmma.
    DEVICE_INLINE void advance() {
        tiles_ += kLayout.tile_bytes / 16;
        header_ += kLayout.header_bytes;
        if (header_ == end_header_) {
            tiles_ = first_tiles_;
            header_ = first_header_;
            parity_ ^= 1;
        }
    }

    // A warp initialises barriers one at a time even with several lanes, so the stages are divided among the warps.
    template <int kWarps = config.threads() / 32>
    DEVICE_INLINE static void init_barriers(const GemmParams& params, int warp) {
        constexpr int kLoaders = 1 + 32 * config.copying_warps();  // one thread loads by TMA
        const int readers = config.tiling.consumer_warps() * (params.schedule.multicast == Multicast::kNone ? 1 : 2);
        StageRing ring(params);
#pragma unroll 1
        for (ring.header_ += warp * kLayout.header_bytes; ring.header_ < ring.end_header_;
             ring.header_ += kWarps * kLayout.header_bytes) {
            // The warp that unpacks scales arrives once, in place of the scale loader's lanes.
            ring.full().init(config.has_step_scales() && params.step_scales.has_packed() ? 2 : kLoaders);
            ring.empty().init(readers);
            if constexpr (config.finishing_warps() > 0) {
                ring.ready().init(config.finishing_warps());
            } else if constexpr (config.has_step_scales()) {
                ring.copied().init(32);
            }
        }
    }

private:
    u32 first_tiles_;
    u32 first_header_;
    u32 end_header_;
    u32 tiles_;
    u32 header_;
    u32 parity_ = 0;
};

// The consumers' side of the ring.
template <const GemmConfig& config>
class StageReader {
public:
    struct Stage {
        u32 handle;  // of its first tile, for wgmma
        u32 header;

        [[nodiscard]] DEVICE_INLINE u32 a_scales() const { return header + StageRing<config>::kLayout.a_scales; }
    };

    // With multicast, lane i releases a stage in CTA i. Otherwise lane 0 releases it in its own CTA.
    DEVICE_INLINE explicit StageReader(const GemmParams& params) : ring_(params, ptx::tile_handle(shared_base())) {
        const bool multicasts = params.schedule.multicast != Multicast::kNone;
        const int rank = multicasts ? lane_index() % 2 : ptx::cluster_rank();
        releases_ = lane_index() < (multicasts ? 2 : 1);
        to_empty_ = ptx::address_in_cta(shared_base(), rank) - shared_base() + StageRing<config>::kLayout.empty;
    }

    // Blocks until the next stage has landed.
    DEVICE_INLINE Stage acquire() {
        if (!landed_) [[unlikely]] {
            ring_.ready().wait(ring_.parity());
            fence_gathered_rows();
        }
        const Stage stage{ring_.tiles(), ring_.header()};
        ring_.advance();
        landed_ = false;
        return stage;
    }

    // Tests the next stage's barrier while a wgmma runs, which takes that latency out of the next acquire().
    DEVICE_INLINE void look_ahead() {
        landed_ = uniform(ring_.ready().test(ring_.parity()));
        fence_gathered_rows();
    }

    DEVICE_INLINE void release(const Stage& stage, bool wholly = true) const {
        __syncwarp();
        ptx::Barrier{stage.header + to_empty_}.arrive_in_cluster_if(releases_ && wholly);
    }

    // How many blocks of K the last released stage has completed. It can be 0 in DequantizedStageReader.
    [[nodiscard]] DEVICE_INLINE static int progress() { return 1; }

private:
    // wgmma sees what cp.async wrote only after a proxy fence.
    DEVICE_INLINE static void fence_gathered_rows() {
        if constexpr (config.a_gathered) {
            ptx::fence_proxy_async();
        }
    }

    StageRing<config> ring_;
    u32 to_empty_;
    bool releases_;
    bool landed_ = false;
};

// The scheduler warp queues tiles ahead of the other warps, so that those spend neither time nor registers on it.
class TileQueue {
public:
    DEVICE_INLINE explicit TileQueue(const GemmParams& params) : control_(control_of(params)) {}

    DEVICE_INLINE void init_barriers(int slot, int reading_warps) const {
        barrier_at(control_.tile_full[slot]).init(1);
        barrier_at(control_.tile_empty[slot]).init(reading_warps);
    }

    // For the thread that has initialised slot 0. The scheduler must then skip() that tile.
    DEVICE_INLINE void push_first(const Tile& tile) const {
        copy_tile(control_.tiles[0], tile);
        barrier_at(control_.tile_full[0]).arrive_if(true);
    }
    DEVICE_INLINE void skip() { ++count_; }

    DEVICE_INLINE void push(const Tile& tile) {
        barrier_at(control_.tile_empty[slot()]).wait(parity() ^ 1);
        if (lane_index() == 0) {
            copy_tile(control_.tiles[slot()], tile);
        }
        __syncwarp();
        barrier_at(control_.tile_full[slot()]).arrive_once();
        ++count_;
    }

    // Blocks until the front tile is known. It stays valid until it is popped.
    [[nodiscard]] DEVICE_INLINE const Tile& peek() const {
        barrier_at(control_.tile_full[slot()]).wait(parity());
        return front();
    }

    // How many tiles this warp has pushed or popped.
    [[nodiscard]] DEVICE_INLINE u32 count() const { return count_; }

    // Only after peek().
    [[nodiscard]] DEVICE_INLINE const Tile& front() const { return control_.tiles[slot()]; }

    // Like peek().
    [[nodiscard]] DEVICE_INLINE Tile copy_front() const {
        Tile tile;
        copy_tile(tile, peek());
        return tile;
    }

    DEVICE_INLINE void pop() {
        __syncwarp();
        barrier_at(control_.tile_empty[slot()]).arrive_once();
        ++count_;
    }

    // For a warp in which one thread reads the queue.
    DEVICE_INLINE void pop_alone() {
        barrier_at(control_.tile_empty[slot()]).arrive_if(true);
        ++count_;
    }

private:
    [[nodiscard]] DEVICE_INLINE u32 slot() const { return count_ % kTileQueueDepth; }
    [[nodiscard]] DEVICE_INLINE u32 parity() const { return count_ / kTileQueueDepth % 2; }

    Control& control_;
    u32 count_ = 0;
};

}  // namespace gemmsmith::sm90
