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
        barrier_at(control_of(params_).started).arrive_once();

        [[maybe_unused]] int acquired_group = -1;
        while (tile.exists()) {
            queue.pop();
            if constexpr (kKGroups) {
                if (tile.group != acquired_group) {
                    acquired_group = tile.group;
                    ptx::acquire_map(params_.k_groups[tile.group].a);
                    ptx::acquire_map(params_.k_groups[tile.group].b);
                }
            }
#pragma unroll 1
            for (int block = 0; block < tile.blocks; ++block) {
                ring.wait_until_empty();
                if (ptx::elect_one()) {
                    if (block >= preloaded) {
                        open_with_b(ring, tile, block);
                    }
                    load_a(ring, tile, block);
                }
                __syncwarp();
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

    static constexpr bool kKGroups = config.schedule == Schedule::kKGroups;
    static constexpr int kShortRows = config.short_box_rows();

    // How many short boxes hold the tile's rows, or 0 to load the whole tile. Both blocks of a pair that shares a
    // agree.
    [[nodiscard]] DEVICE_INLINE static int short_boxes(const Tile& tile) {
        if constexpr (kShortRows == 0) {
            return 0;
        } else {
            const int boxes = ceil_div(tile.rows, kShortRows);
            return boxes * kShortRows < config.tiling.m() ? boxes : 0;
        }
    }

    [[nodiscard]] DEVICE_INLINE static int k_of(const Tile& tile, int block) {
        return (kKGroups ? block : tile.first_block + block) * config.block_elements();
    }

    DEVICE_INLINE void open_with_b(const StageRing<config>& ring, const Tile& tile, int block) const {
        const int boxes = short_boxes(tile);
        ring.full().arrive_expecting(params_.b_bytes +
                                     (boxes > 0 ? boxes * kShortRows * kBlockBytes : params_.a_bytes));
        const TensorMap& map = kKGroups ? params_.k_groups[tile.group].b : params_.b;
        const ptx::BoxOrigin at{k_of(tile, block), tile.column,
                                config.schedule == Schedule::kRowGroups ? tile.group : 0};
        load<config.tiling.n(), config.b_transposed>(ring, kLayout.b, map, at, params_.schedule.sharing == Sharing::kB,
                                                     params_.b_policy);
    }

    DEVICE_INLINE void load_a(const StageRing<config>& ring, const Tile& tile, int block) const {
        const bool grouped = config.schedule == Schedule::kRowGroups && params_.a_is_grouped();
        const ptx::BoxOrigin at{k_of(tile, block), tile.row, grouped ? tile.group : 0};
        const int boxes = short_boxes(tile);
#pragma unroll 1
        for (int row = 0; row < boxes * kShortRows; row += kShortRows) {
            ptx::load_box(16 * ring.tiles() + kLayout.a + row * kBlockBytes, params_.a_short, {at.x, at.y + row, at.z},
                          ring.full(), params_.a_policy);
        }
        if (boxes == 0) {
            const TensorMap& map = kKGroups ? params_.k_groups[tile.group].a : params_.a;
            load<config.tiling.m(), config.a_transposed>(ring, kLayout.a, map, at,
                                                         params_.schedule.sharing == Sharing::kA, params_.a_policy);
        }
    }

    // `at` is (K, row, group). A transposed tile is a run of boxes of 64 rows, since the swizzle spans 128 bytes.
    template <int kRows, bool kTransposed>
    DEVICE_INLINE static void load(const StageRing<config>& ring, int offset, const TensorMap& map, ptx::BoxOrigin at,
                                   bool shared, CachePolicy policy) {
        const auto for_each_box = [&](int first_row, int rows, const auto& load_box) {
#pragma unroll
            for (int row = 0; row < rows; row += kTransposed ? kMmaRows : kRows) {
                const int y = at.y + first_row + row;
                load_box(16 * ring.tiles() + offset + (first_row + row) * kBlockBytes,
                         kTransposed ? ptx::BoxOrigin{y, at.x, at.z} : ptx::BoxOrigin{at.x, y, at.z});
            }
        };
        if (shared) {
            for_each_box(ptx::cluster_rank() * (kRows / 2), kRows / 2, [&](u32 to, ptx::BoxOrigin from) {
                ptx::load_box_for_pair(to, map, from, ring.full(), policy);
            });
        } else {
            for_each_box(0, kRows,
                         [&](u32 to, ptx::BoxOrigin from) { ptx::load_box(to, map, from, ring.full(), policy); });
        }
    }

    const GemmParams& params_;
};

}  // namespace gemmsmith::sm90
