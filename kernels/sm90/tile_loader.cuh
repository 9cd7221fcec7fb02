// The warp that fills the stages with tiles of a and b. With small tiles its loop is what limits the kernel, so one
// thread runs it with nothing to decide inside.
#pragma once

#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace gemmsmith::sm90 {

// This block's share of one operand's tile. A transposed tile is a run of boxes of 64 rows, since the swizzle spans
// 128 bytes.
template <int kRows, bool kTransposed, bool kShared>
struct TileSource {
    const TensorMap& map;
    int offset;  // in the stage
    int row;
    int group;
    CachePolicy policy;

    DEVICE_INLINE void load(u32 stage, int k, ptx::Barrier full) const {
        constexpr int kOwnRows = kShared ? kRows / 2 : kRows;
        const int first = kShared ? ptx::cluster_rank() * kOwnRows : 0;
#pragma unroll
        for (int box = 0; box < kOwnRows; box += kTransposed ? kMmaRows : kOwnRows) {
            const u32 to = stage + offset + (first + box) * kBlockBytes;
            const int y = row + first + box;
            const ptx::BoxOrigin at = kTransposed ? ptx::BoxOrigin{y, k, group} : ptx::BoxOrigin{k, y, group};
            if constexpr (kShared) {
                ptx::load_box_for_pair(to, map, at, full, policy);
            } else {
                ptx::load_box(to, map, at, full, policy);
            }
        }
    }
};

template <GemmConfig config, Sharing kSharing>
class TileLoader {
public:
    DEVICE_INLINE explicit TileLoader(const GemmParams& params) : params_(params), ring_(params) {}

    DEVICE_INLINE void run() {
        TileQueue queue(params_);
        Tile tile = queue.copy_front();
        if constexpr (config.schedule == Schedule::kDense) {
            start_early(tile);
        } else {
            let_next_kernel_follow();
        }
        [[maybe_unused]] int acquired_group = -1;
#pragma unroll 1
        while (tile.exists()) {
            queue.pop_alone();
            if constexpr (kKGroups) {
                if (tile.group != acquired_group) {
                    acquired_group = tile.group;
                    ptx::acquire_map(params_.k_groups[tile.group].a);
                    ptx::acquire_map(params_.k_groups[tile.group].b);
                }
            }
            load(tile);
            tile = queue.copy_front();
        }

        // The other block of a pair arrives on our barriers, so this block must outlive its last release.
        if constexpr (kSharing != Sharing::kNone) {
#pragma unroll 1
            for (int stage = 0; stage < params_.layout.buffering.stages; ++stage) {
                ring_.wait_until_empty();
                ring_.advance();
            }
        }
    }

private:
    static constexpr StageLayout kLayout{config};
    static constexpr bool kKGroups = config.schedule == Schedule::kKGroups;
    static constexpr bool kRowGroups = config.schedule == Schedule::kRowGroups;
    static constexpr int kShortRows = config.short_box_rows();
    static constexpr int kStep = config.block_elements();

    DEVICE_INLINE static void let_next_kernel_follow() {
        ptx::wait_for_previous_kernel();
        ptx::let_next_kernel_start();
    }

    [[nodiscard]] DEVICE_INLINE auto a_of(const Tile& tile) const {
        return TileSource<config.tiling.m(), config.a_transposed, kSharing == Sharing::kA>{
            kKGroups ? params_.k_groups[tile.group].a : params_.a, kLayout.a, tile.row,
            kRowGroups && params_.a_is_grouped() ? tile.group : 0, params_.a_policy};
    }

    [[nodiscard]] DEVICE_INLINE auto b_of(const Tile& tile) const {
        return TileSource<config.tiling.n(), config.b_transposed, kSharing == Sharing::kB>{
            kKGroups ? params_.k_groups[tile.group].b : params_.b, kLayout.b, tile.column, kRowGroups ? tile.group : 0,
            params_.b_policy};
    }

    // Loads b into the first stages before the previous kernel has ended, and takes those blocks off the tile.
    DEVICE_INLINE void start_early(Tile& tile) {
        const int blocks = smaller(params_.preload_blocks, tile.blocks);
        StageRing<config> early = ring_;
#pragma unroll 1
        for (int block = 0; block < blocks; ++block) {
            early.full().arrive_expecting(params_.a_bytes + params_.b_bytes);
            b_of(tile).load(16 * early.tiles(), (tile.first_block + block) * kStep, early.full());
            early.advance();
        }
        let_next_kernel_follow();
#pragma unroll 1
        for (int block = 0; block < blocks; ++block) {
            a_of(tile).load(16 * ring_.tiles(), tile.first_block * kStep, ring_.full());
            ring_.advance();
            ++tile.first_block;
            --tile.blocks;
        }
    }

    DEVICE_INLINE void load(const Tile& tile) {
        const auto a = a_of(tile);
        if constexpr (kShortRows > 0) {
            // Both blocks of a pair that shares a have the same rows, so they agree on this.
            const int rows = round_up(tile.rows, kShortRows);
            if (rows < config.tiling.m()) {
                load_blocks(tile, rows * kBlockBytes, [&](u32 stage, int k, ptx::Barrier full) {
#pragma unroll 1
                    for (int row = 0; row < rows; row += kShortRows) {
                        ptx::load_box(stage + a.offset + row * kBlockBytes, params_.a_short, {k, a.row + row, a.group},
                                      full, a.policy);
                    }
                });
                return;
            }
        }
        load_blocks(tile, params_.a_bytes, [&](u32 stage, int k, ptx::Barrier full) { a.load(stage, k, full); });
    }

    template <typename LoadA>
    DEVICE_INLINE void load_blocks(const Tile& tile, int a_bytes, const LoadA& load_a) {
        const auto b = b_of(tile);
        const int bytes = a_bytes + params_.b_bytes;
        const int first = kKGroups ? 0 : tile.first_block * kStep;  // a group's maps start where it does
        const int end = first + tile.blocks * kStep;
#pragma unroll 1
        for (int k = first; k < end; k += kStep) {
            ring_.wait_until_empty();
            b.load(16 * ring_.tiles(), k, ring_.full());
            load_a(16 * ring_.tiles(), k, ring_.full());
            ring_.full().arrive_expecting(bytes);
            ring_.advance();
        }
    }

    const GemmParams& params_;
    StageRing<config> ring_;
};

template <GemmConfig config>
DEVICE_INLINE void load_tiles(const GemmParams& params) {
    if (ptx::elect_one()) {
        if (config.can_share_a() && params.schedule.sharing == Sharing::kA) {
            TileLoader<config, Sharing::kA>(params).run();
        } else if (config.can_share_b() && params.schedule.sharing == Sharing::kB) {
            TileLoader<config, Sharing::kB>(params).run();
        } else {
            TileLoader<config, Sharing::kNone>(params).run();
        }
    }
    __syncwarp();
}

}  // namespace gemmsmith::sm90
