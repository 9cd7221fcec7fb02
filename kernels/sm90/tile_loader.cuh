// The warp that fills the stages with tiles of a and b.
#pragma once

#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace gemmsmith::sm90 {

template <GemmConfig config>
class TileLoader {
public:
    DEVICE_INLINE explicit TileLoader(const GemmParams& params) : params_(params) {}

    DEVICE_INLINE void run() const {
        TileQueue queue(params_);
        StageRing<config> ring(params_);
        Tile tile = uniform_copy(queue.peek());

        int preloaded = smaller(params_.head_start.preload_blocks, tile.blocks);
        StageRing<config> early = ring;
#pragma unroll 1
        for (int block = 0; block < preloaded; ++block) {
            if (ptx::elect_one()) {
                open_with_b(early, tile, block);
            }
            early.advance();
        }

        ptx::wait_for_previous_kernel();
        if (params_.head_start.trigger & 1) {
            ptx::let_next_kernel_start();
        }
        if (ptx::elect_one()) {
            barrier_at(control_of(params_).started).arrive();
        }

        while (tile.exists()) {
            queue.pop();
#pragma unroll 1
            for (int block = 0; block < tile.blocks; ++block) {
                ring.wait_until_empty();
                if (ptx::elect_one()) {
                    if (block >= preloaded) {
                        open_with_b(ring, tile, block);
                    }
                    load_a(ring, tile, block);
                }
                ring.advance();
            }
            preloaded = 0;
            tile = uniform_copy(queue.peek());
        }
        if (!(params_.head_start.trigger & 4)) {
            ptx::let_next_kernel_start();
        }

        // The other block of a pair arrives on our barriers, so this block must outlive its last release.
        if (params_.schedule.sharing != Sharing::kNone) {
#pragma unroll 1
            for (int stage = 0; stage < params_.layout.buffering.stages; ++stage) {
                ring.wait_until_empty();
                ring.advance();
            }
        }
    }

private:
    static constexpr StageLayout kLayout{config};

    DEVICE_INLINE void open_with_b(const StageRing<config>& ring, const Tile& tile, int block) const {
        ring.full().arrive_expecting(params_.stage_bytes);
        const ptx::BoxOrigin at{(tile.first_block + block) * kBlockBytes, tile.column, 0};
        load<config.tiling.n()>(ring, kLayout.b, params_.b, at, params_.schedule.sharing == Sharing::kB,
                                params_.b_policy);
    }

    DEVICE_INLINE void load_a(const StageRing<config>& ring, const Tile& tile, int block) const {
        const ptx::BoxOrigin at{(tile.first_block + block) * kBlockBytes, tile.row, 0};
        load<config.tiling.m()>(ring, kLayout.a, params_.a, at, params_.schedule.sharing == Sharing::kA,
                                params_.a_policy);
    }

    template <int kRows>
    DEVICE_INLINE static void load(const StageRing<config>& ring, int offset, const TensorMap& map, ptx::BoxOrigin at,
                                   bool shared, CachePolicy policy) {
        const u32 to = 16 * ring.tiles() + offset;
        if (shared) {
            const int first_row = ptx::cluster_rank() * (kRows / 2);
            at.y += first_row;
            ptx::load_box_for_pair(to + first_row * kBlockBytes, map, at, ring.full(), policy);
        } else {
            ptx::load_box(to, map, at, ring.full(), policy);
        }
    }

    const GemmParams& params_;
};

}  // namespace gemmsmith::sm90
