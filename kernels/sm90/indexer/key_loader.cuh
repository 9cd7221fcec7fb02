// The warps that fill the stages with keys and their scales. Where a tile reaches past its item's last key, it may hold
// anything, since those logits are never stored. No entry of the page table past that key is read.
#pragma once

#include "kernels/ptx/control.cuh"
#include "kernels/ptx/staging.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/indexer/shared.cuh"

namespace gemmsmith::sm90::indexer {

template <const IndexerConfig& config>
class KeyLoader {
public:
    static constexpr int kWarps = config.source == KeySource::kSmallPages ? 2 : 1;
    // Arrivals on a stage's `full` barrier: one for each lane that uses cp.async, and one for TMA.
    static constexpr int kArrivals =
        (config.source == KeySource::kPages ? 0 : 32 * kWarps) + (config.source == KeySource::kSmallPages ? 0 : 1);

    DEVICE_INLINE KeyLoader(const IndexerParams& params, int warp) : params_(params), warp_(warp) {}

    DEVICE_INLINE void run() {
        for_each_segment<config>(params_, [&](const Item& segment) {
            if constexpr (config.source == KeySource::kFlat) {
                load_flat(segment);
            } else if constexpr (config.source == KeySource::kPages) {
                load_pages(segment);
            } else {
                load_small_pages(segment);
            }
        });
        ptx::wait_for_all_copies();
    }

    // Prefetches the CTA's first tiles of paged keys into L2.
    DEVICE_INLINE void prefetch() const {
        // A stale page number only wastes a prefetch. After a relaxed load here, ptxas treats all warps as divergent.
        using WeakLoad = generic::indexer::GlobalLoad<>;
        const int shift = params_.pages.box_shift;
        int tiles_left = params_.early_tiles;
        for_each_segment<config>(params_, [&](const Item& segment) {
            const int tiles = smaller(segment.tiles, tiles_left);
            const int keys = segment.end_key == 0 ? 0 : smaller(tiles * kTileKeys, segment.end_key - segment.first_key);
            tiles_left -= tiles;
#pragma unroll 1
            for (int offset = lane_index() << shift; offset < keys; offset += 32 << shift) {
                const PageSlot place =
                    clamped(look_up<WeakLoad>(segment, (segment.first_key + offset) >> shift << shift));
                ptx::prefetch_bytes(key_at(place), params_.head_size << shift);
                ptx::prefetch_bytes(scale_at(place), 4 << shift);
            }
            __syncwarp();  // or ptxas treats the consumers, too, as divergent from here on
        });
    }

private:
    struct Stage {
        u32 keys;
        u32 scales;
        ptx::Barrier full;
    };

    struct PageSlot {
        int page;
        int slot;
    };

    // Blocks until the next stage is empty.
    DEVICE_INLINE Stage acquire() {
        auto& shared = Shared<config>::get();
        const KeyHeader& header = shared.key_headers[ring_.slot];
        barrier_at(header.empty).wait(ring_.parity ^ 1);
        const Stage stage{shared_address(shared.keys[ring_.slot]), shared_address(header.scales),
                          barrier_at(header.full)};
        ring_.advance();
        return stage;
    }

    DEVICE_INLINE void tma_load(const Stage& stage, int row, PageSlot from) const {
#pragma unroll
        for (int byte = 0; byte < config.tile_bytes(1); byte += config.chunk_bytes()) {
            ptx::tma_load(stage.keys + config.offset_in_tile(kTileKeys, row, byte), params_.keys,
                          {byte, from.slot, from.page}, stage.full, params_.key_policy);
        }
    }

    // The page number is not clamped yet, so that nothing waits for its load until `clamped` is called.
    template <typename PageLoad = Load<config>>
    [[nodiscard]] DEVICE_INLINE PageSlot look_up(const Item& segment, int key) const {
        const PageParams& pages = params_.pages;
        const int entry = key / pages.size;
        const u8* from = pages.table + segment.request * pages.table_request_stride + entry * pages.table_entry_stride;
        return {PageLoad{}(*reinterpret_cast<const int*>(from)), key - entry * pages.size};
    }

    [[nodiscard]] DEVICE_INLINE PageSlot clamped(PageSlot place) const {
        return {clamp_page(place.page, params_.pages.count), place.slot};
    }

    [[nodiscard]] DEVICE_INLINE const u8* key_at(PageSlot place) const {
        return params_.pages.data + place.page * params_.pages.stride + i64{place.slot} * params_.head_size;
    }

    [[nodiscard]] DEVICE_INLINE const u8* scale_at(PageSlot place) const {
        return key_at({place.page, params_.pages.size}) + i64{place.slot} * 4;
    }

    DEVICE_INLINE void load_flat(const Item& segment) {
#pragma unroll 1
        for (int tile = 0; tile < segment.tiles; ++tile) {
            const int first = segment.first_key + tile * kTileKeys;
            const Stage stage = acquire();
            if (ptx::elect_one()) {
                tma_load(stage, 0, {0, first});
                stage.full.arrive_expecting(config.tile_bytes(kTileKeys));
            }
            __syncwarp();
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int row = 32 * half + lane_index();
                const int key = smaller(first + row, segment.end_key - 1);
                ptx::copy_word_async(stage.scales + 4 * row, params_.key_scales + key * params_.key_scale_stride);
            }
            stage.full.arrive_after_copies();
        }
    }

    // Each lane looks up one of the next 32 boxes, and loads it once its tile has a stage.
    DEVICE_INLINE void load_pages(const Item& segment) {
        const int shift = params_.pages.box_shift;
        const int offset = lane_index() << shift;
        const int batch_tiles = (32 << shift) / kTileKeys;
#pragma unroll 1
        for (int first_tile = 0; first_tile < segment.tiles; first_tile += batch_tiles) {
            const int key = smaller(segment.first_key + first_tile * kTileKeys + offset, segment.end_key - 1);
            const PageSlot place = clamped(look_up(segment, key >> shift << shift));
            const u8* scales = scale_at(place);
            const int tiles = smaller(batch_tiles, segment.tiles - first_tile);
#pragma unroll 1
            for (int tile = 0; tile < tiles; ++tile) {
                const Stage stage = acquire();
                if (offset / kTileKeys == tile) {
                    const int row = offset % kTileKeys;
                    tma_load(stage, row, place);
                    ptx::load_bytes(stage.scales + 4 * row, scales, 4 << shift, stage.full, params_.key_policy);
                    if (row == 0) {
                        stage.full.arrive_expecting(config.tile_bytes(kTileKeys) + 4 * kTileKeys);
                    }
                }
                __syncwarp();
            }
        }
    }

    // Each lane looks up one key of its warp's half of the tile, a tile ahead. The warp then copies them one by one.
    DEVICE_INLINE void load_small_pages(const Item& segment) {
        const int first_row = 32 * warp_;
        int key = segment.first_key + first_row + lane_index();
        PageSlot next = look_up(segment, smaller(key, segment.end_key - 1));
#pragma unroll 1
        for (int tile = 0; tile < segment.tiles; ++tile) {
            const PageSlot place = clamped(next);
            key += kTileKeys;
            next = look_up(segment, smaller(key, segment.end_key - 1));
            const Stage stage = acquire();
            ptx::copy_word_async(stage.scales + 4 * (first_row + lane_index()), scale_at(place));
            const u64 own_key = reinterpret_cast<u64>(key_at(place));
#pragma unroll 8
            for (int row = 0; row < 32; ++row) {
                copy_key(stage, first_row + row, reinterpret_cast<const u8*>(__shfl_sync(kAllLanes, own_key, row)));
            }
            stage.full.arrive_after_copies();
        }
    }

    DEVICE_INLINE void copy_key(const Stage& stage, int row, const u8* from) const {
#pragma unroll
        for (int first = 0; first < 32 * config.steps; first += 128) {
            const int byte = first + 4 * lane_index();
            if (byte < 32 * config.steps) {
                const bool exists = byte < params_.head_size;
                ptx::copy_word_or_zeros_async(stage.keys + config.swizzled(config.offset_in_tile(kTileKeys, row, byte)),
                                              from + (exists ? byte : 0), exists);
            }
        }
    }

    const IndexerParams& params_;
    int warp_;
    KeyPosition<config> ring_;
};

}  // namespace gemmsmith::sm90::indexer
