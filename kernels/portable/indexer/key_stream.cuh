// A warp's own cp.async pipeline of keys: through the page table or the metadata of sparse logits, into one or two
// stages, and then into registers.
#pragma once

#include "kernels/common/indexer/sparse.h"
#include "kernels/portable/indexer/shared.cuh"
#include "kernels/ptx/staging.cuh"

namespace gemmsmith::portable::indexer {

// A warp's tile of keys as the A operand of `mma`: two fragments of 16 keys.
template <const IndexerConfig& config>
struct WarpTile {
    static constexpr int kSteps = config.operand_vectors() / 2;

    u32 fragments[2][kSteps][4];
    float scale;  // of the key whose logit this lane stores
};

// Of a warp tile's keys, lane 4g + q stores the logit of this one.
DEVICE_INLINE int own_key() {
    return lane_index() / 4 + 8 * (lane_index() % 4);
}

// The warps of a CTA take a segment's warp tiles round-robin. Key indices are unsigned, since the one after the last
// may pass 2^31. A tile that reaches past the segment's last key repeats that key, so no later page is ever looked up.
// For sparse logits these indices are columns, which the metadata maps to keys.
template <const IndexerConfig& config>
class KeyStream {
public:
    static constexpr u32 kCtaKeys = config.warps * kWarpTileKeys;

    // Starts to fill the stages.
    DEVICE_INLINE KeyStream(const IndexerParams& params, int request, u32 first_key, u32 end_key)
        : params_(params), request_(request), next_key_(first_key), end_key_(end_key) {
        look_up();
#pragma unroll 1
        for (int stage = 0; stage < params.layout.stages; ++stage) {
            refill();
        }
    }

    // Blocks until the oldest stage has landed. It is then refilled at once, so the registers act as one more stage.
    DEVICE_INLINE void take(WarpTile<config>& tile) {
        if (params_.layout.stages == 1) {
            ptx::wait_for_copy_groups<0>();
        } else {
            ptx::wait_for_copy_groups<1>();
        }
        __syncwarp();
        read(tile);
        __syncwarp();
        refill();
    }

private:
    static constexpr int kVectors = config.vectors();

    // An XOR swizzle, which puts the same vector of eight neighbouring rows in different banks.
    DEVICE_INLINE static u32 offset(u32 row, u32 vector) {
        constexpr int kSwapped = smaller(kVectors, 8);
        return 16 * (row * kVectors + (vector ^ row / (8 / kSwapped) % kSwapped));
    }

    // The stage's first row, among those of all warps and stages.
    [[nodiscard]] DEVICE_INLINE u32 first_row() const {
        return stage_ * kCtaKeys + threadIdx.x / 32 * kWarpTileKeys;
    }
    [[nodiscard]] DEVICE_INLINE u32 keys() const {
        return shared_address(indexer_memory) + 16 * kVectors * first_row();
    }
    [[nodiscard]] DEVICE_INLINE u32* scales() const {
        return shared_at<u32>(params_.layout.key_scales) + first_row();
    }
    [[nodiscard]] DEVICE_INLINE u32 lanes_key() const {
        return smaller(next_key_ + lane_index(), end_key_ - 1);
    }

    // Reads the page table or the metadata one tile ahead of the copies, so that they do not wait for it.
    DEVICE_INLINE void look_up() {
        if constexpr (config.is_sparse()) {
            offset_ = lanes_key() % config.sparse_block;
            entry_ = ptx::load_global_32(params_.metadata + request_ * params_.metadata_words + kFirstEntryWord +
                                         lanes_key() / config.sparse_block);
        } else if constexpr (config.paged) {
            const PageParams& pages = params_.pages;
            const u32 entry = lanes_key() / pages.size;
            offset_ = lanes_key() - entry * pages.size;
            entry_ = ptx::load_global_32(pages.table + request_ * pages.table_request_stride +
                                         entry * pages.table_entry_stride);
        }
    }

    DEVICE_INLINE void refill() {
        if (next_key_ < end_key_) {
            const auto entry = static_cast<int>(entry_);
            if constexpr (config.is_sparse() && config.paged) {
                const PageSlot place =
                    slot_of_entry(entry, static_cast<int>(offset_), config.sparse_block, params_.pages.size);
                copy_from_page(place.page, place.slot);
            } else if constexpr (config.is_sparse()) {
                copy_flat(key_of_entry(entry, static_cast<int>(offset_), params_.key_count));
            } else if constexpr (config.paged) {
                copy_from_page(entry, offset_);
            } else {
                copy_flat(lanes_key());
            }
            next_key_ += kCtaKeys;
            look_up();
        }
        ptx::close_copy_group();
        stage_ = params_.layout.stages - 1 - stage_;
    }

    DEVICE_INLINE void copy_from_page(int number, u32 slot) const {
        const PageParams& pages = params_.pages;
        const u8* page = pages.data + clamp_page(number, pages.count) * pages.stride;
        copy(page + i64{slot} * params_.head_bytes, page + i64{pages.size} * params_.head_bytes + i64{slot} * 4);
    }

    DEVICE_INLINE void copy_flat(u32 key) const {
        copy(params_.keys + key * params_.key_stride, params_.key_scales + key * params_.key_scale_stride);
    }

    // Each lane knows where one key is, and neighbouring lanes copy neighbouring bytes. Padding is never written.
    DEVICE_INLINE void copy(const u8* key, const u8* scale) const {
        ptx::copy_word_async(shared_address(scales() + lane_index()), scale);
        if (!config.paged || params_.pages_in_vectors) {
            copy_vectors(key);
        } else {
            copy_words(key);
        }
    }

    DEVICE_INLINE static const u8* key_of_lane(const u8* key, int lane) {
        return reinterpret_cast<const u8*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(key), lane));
    }

    DEVICE_INLINE void copy_vectors(const u8* key) const {
        const int vector = lane_index() % kVectors;
#pragma unroll
        for (int first = 0; first < kWarpTileKeys; first += 32 / kVectors) {
            const int row = first + lane_index() / kVectors;
            const u8* from = key_of_lane(key, row) + 16 * vector;
            if (16 * vector < params_.head_bytes) {
                ptx::copy_vector_async(keys() + offset(row, vector), from);
            }
        }
    }

    DEVICE_INLINE void copy_words(const u8* key) const {
#pragma unroll 1
        for (int index = lane_index(); index < kWarpTileKeys * 4 * kVectors; index += 32) {
            const int row = index / (4 * kVectors);
            const int byte = index % (4 * kVectors) * 4;
            const u8* from = key_of_lane(key, row) + byte;
            if (byte < params_.head_bytes) {
                ptx::copy_word_async(keys() + offset(row, byte / 16) + byte % 16, from);
            }
        }
    }

    DEVICE_INLINE void read(WarpTile<config>& tile) const {
        tile.scale = config.is_mx() ? 1 : __uint_as_float(scales()[own_key()]);
#pragma unroll
        for (int fragment = 0; fragment < 2; ++fragment) {
#pragma unroll
            for (int pair = 0; pair < kVectors / 2; ++pair) {
                u32 words[4];
                ptx::load_matrices(words,
                                   keys() + offset(16 * fragment + lane_index() % 16, 2 * pair + lane_index() / 16));
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    widen(tile.fragments[fragment], words[i], 16 * fragment + 8 * (i % 2), 2 * pair + i / 2);
                }
            }
        }
    }

    // `word` is this lane's part of one vector of the eight keys from `row`.
    DEVICE_INLINE void widen(u32 (&steps)[WarpTile<config>::kSteps][4], u32 word, int row, int vector) const {
        const u32 scale =
            config.is_mx() ? scale_pair<config>(scales()[row + lane_index() / 4], vector, params_.head_bytes) : 0;
        unrolled<config.widening()>([&](auto part) {
            const int place = vector * config.widening() + part;
            steps[place / 2][place % 2 * 2 + row / 8 % 2] = operand_word<config, part>(word, scale);
        });
    }

    const IndexerParams& params_;
    int request_;
    u32 next_key_;  // the first that is yet to be copied
    u32 end_key_;
    u32 stage_ = 0;
    u32 entry_ = 0;   // of the page table or the metadata, for this lane's key in the next tile, not yet clamped
    u32 offset_ = 0;  // of that key in its page or block
};

}  // namespace gemmsmith::portable::indexer
