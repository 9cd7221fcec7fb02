#pragma once

#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/sm90/indexer/shared.cuh"

namespace gemmsmith::sm90::indexer {

// A consumer warp's side of the ring of keys. It keeps addresses ready, so that a wgmma directly follows each wait.
template <const IndexerConfig& config>
class KeyReader {
public:
    struct Stage {
        u32 handle;  // of its keys, for wgmma
        u32 scales;

        [[nodiscard]] DEVICE_INLINE ptx::Barrier full() const { return {scales + 4 * kTileKeys}; }
        [[nodiscard]] DEVICE_INLINE ptx::Barrier empty() const { return {full().address + 8}; }
    };

    DEVICE_INLINE explicit KeyReader(int first_stage)
        : next_{ptx::tile_handle(shared_address(Shared<config>::get().keys[first_stage])),
                shared_address(&Shared<config>::get().key_headers[first_stage])} {}

    // Blocks until this warpgroup's next stage has landed.
    DEVICE_INLINE Stage acquire() {
        const Stage stage = next_;
        if (!landed_) [[unlikely]] {
            stage.full().wait(parity_);
        }
        if constexpr (config.source == KeySource::kSmallPages) {
            ptx::fence_proxy_async();
        }
        const bool wraps = --left_ == 0;
        const int steps = wraps ? kKeySplits - kStages : kKeySplits;
        next_.handle += steps * (config.tile_bytes(kTileKeys) / 16);
        next_.scales += steps * static_cast<int>(sizeof(KeyHeader));
        left_ = wraps ? kStages / kKeySplits : left_;
        parity_ ^= wraps ? 1 : 0;
        landed_ = false;
        return stage;
    }

    // Called while a wgmma runs, this takes the barrier's latency out of the next acquire.
    DEVICE_INLINE void look_ahead() { landed_ = uniform(next_.full().test(parity_)); }

    // Comes between a stage's last read and its release, while a wgmma hides it. Only the scales of pages need
    // it: TMA overwrites them, and an mbarrier alone does not order that after an ordinary load.
    DEVICE_INLINE static void finish_reading() {
        if constexpr (config.source == KeySource::kPages) {
            ptx::fence_proxy_async();
        }
    }

    DEVICE_INLINE static void release(const Stage& stage) {
        __syncwarp();
        stage.empty().arrive_once();
    }

private:
    static constexpr int kKeySplits = config.tiling.key_splits();
    static constexpr int kStages = IndexerBuffering(config).stages;

    Stage next_;
    int left_ = kStages / kKeySplits;  // of this warpgroup's stages, before it starts again at its first
    u32 parity_ = 0;
    bool landed_ = false;
};

}  // namespace gemmsmith::sm90::indexer
