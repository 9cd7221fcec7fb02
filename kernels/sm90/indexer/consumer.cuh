// A consumer warp: multiplies tiles of keys by its query group, and sums the heads.
//
// The sum takes two instructions for each accumulator, and the tensor cores idle unless another wgmma is queued
// meanwhile. Everything else is kept out of the loop: the weights stay in registers, and a lane needs no other lane's
// accumulators. Two warpgroups with one wgmma of 256 columns each overlap best. On an H100, half-width wgmmas were 1%
// to 5% slower, whether in three or four warpgroups or with two sets of accumulators.
#pragma once

#include "kernels/ptx/convert.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/sm90/indexer/key_reader.cuh"

namespace gemmsmith::sm90::indexer {

template <const IndexerConfig& config, typename Mma>
class Consumer {
public:
    DEVICE_INLINE explicit Consumer(int warp)
        : group_(kTiling.splits_keys ? 0 : warp / 4),
          row_(warp % 4 * 16 + lane_index() / 4),
          tile_offset_(kTiling.splits_keys ? warp / 4 : 0),
          keys_(tile_offset_) {}

    DEVICE_INLINE void run() {
        auto& shared = Shared<config>::get();
        for (QueryPosition<config> queries;; queries.advance()) {
            const auto& header = shared.query_headers[queries.slot];
            barrier_at(header.full).wait(queries.parity);
            int tiles = uniform(header.tiles) - tile_offset_;
            if (tiles + tile_offset_ == 0) {
                return;
            }
            open_segment(header);
            const u32 group = ptx::tile_handle(shared_address(shared.queries[queries.slot][group_]));
#pragma unroll 1
            for (; tiles > 0; tiles -= kKeySplits) {
                score_tile(group);
            }
            tile_offset_ = -tiles;
            __syncwarp();
            barrier_at(header.empty).arrive_once();
        }
    }

private:
    static constexpr IndexerTiling kTiling = config.tiling;
    static constexpr int kKeySplits = kTiling.key_splits();
    static constexpr int kAccumulators = config.columns() / 2;
    static constexpr int kBytes = bytes_of(config.logits);

    // A lane has the accumulators of two keys, 8 apart. Lanes that share a query each finish one of them.
    static constexpr int kOwnKeys = kTiling.lanes == 1 ? 2 : 1;
    [[nodiscard]] DEVICE_INLINE int own_row() const {
        return row_ + (kOwnKeys == 1 ? lane_index() % 2 * 8 : 0);
    }

    template <typename Header>
    DEVICE_INLINE void open_segment(const Header& header) {
        const int quad = lane_index() % 4;
#pragma unroll
        for (int i = 0; i < config.lane_heads; i += 4) {
            ptx::load_shared<4>(weights_ + i, shared_address(header.weights[group_][i / 4][quad]));
        }
        const QueryOutput& output = header.outputs[group_][quad];
        const int key = header.first_key + tile_offset_ * kTileKeys + own_row();
        logit_ = output.logits + i64{key} * kBytes;
        place_in_window_ = key - output.first;
        window_length_ = kTiling.lanes == 4 && quad >= 2 ? 0 : output.length;
    }

    DEVICE_INLINE void score_tile(u32 group) {
        float dots[kAccumulators];
        const auto stage = keys_.acquire();
        multiply(dots, stage.handle, group);
        float scales[kOwnKeys];
#pragma unroll
        for (int i = 0; i < kOwnKeys; ++i) {
            ptx::load_shared<1>(scales + i, stage.scales + 4 * (own_row() + 8 * i));
        }
        keys_.look_ahead();
        keys_.finish_reading();
        ptx::wgmma_wait<0>();
        ptx::pin(dots);
        keys_.release(stage);

        float sums[4];  // for each key, of the even and of the odd heads
        add_heads(sums, dots);
        store(sums, scales);
    }

    DEVICE_INLINE static void multiply(float (&dots)[kAccumulators], u32 keys, u32 group) {
        constexpr int kRowBytes = config.chunk_bytes();
        ptx::pin(dots);
        ptx::wgmma_fence();
#pragma unroll
        for (int step = 0; step < config.steps; ++step) {
            Mma::run(dots, ptx::descriptor_at<kRowBytes>(keys, config.offset_in_tile(kTileKeys, 0, 32 * step)),
                     ptx::descriptor_at<kRowBytes>(group, config.offset_in_tile(config.columns(), 0, 32 * step)),
                     step > 0);
        }
        ptx::wgmma_commit();
        __syncwarp();  // keeps the reads of scales from between the wgmmas
    }

    // x + |x| is twice relu(x), and the weights are halved. That is 2.5% faster on an H100 than a maximum.
    DEVICE_INLINE void add_heads(float (&sums)[4], const float (&dots)[kAccumulators]) const {
#pragma unroll
        for (int i = 0; i < kAccumulators; ++i) {
            const float rectified = dots[i] + fabsf(dots[i]);
            sums[i % 4] = fmaf(rectified, weights_[i / 4 * 2 + i % 2], i < 4 ? 0.0F : sums[i % 4]);
        }
    }

    DEVICE_INLINE void store(const float (&sums)[4], const float (&scales)[kOwnKeys]) {
        float totals[2] = {sums[0] + sums[1], sums[2] + sums[3]};
        if constexpr (kTiling.lanes >= 2) {
            const bool odd = lane_index() % 2 == 1;
            totals[0] = (odd ? totals[1] : totals[0]) + __shfl_xor_sync(kAllLanes, odd ? totals[0] : totals[1], 1);
        }
        if constexpr (kTiling.lanes == 4) {
            totals[0] += __shfl_xor_sync(kAllLanes, totals[0], 2);
        }
#pragma unroll
        for (int i = 0; i < kOwnKeys; ++i) {
            ptx::store_element_if<config.logits>(place_in_window_ + 8 * i < window_length_, logit_ + 8 * i * kBytes,
                                                 totals[i] * scales[i]);
        }
        logit_ += kKeySplits * kTileKeys * kBytes;
        place_in_window_ += kKeySplits * kTileKeys;
    }

    int group_;
    int row_;          // of a tile: this lane's first key
    int tile_offset_;  // tiles that other warpgroups take before this one's next
    KeyReader<config> keys_;

    float weights_[config.lane_heads];
    u8* logit_ = nullptr;
    u32 place_in_window_ = 0;  // wraps around for a key before the window
    u32 window_length_ = 0;
};

}  // namespace gemmsmith::sm90::indexer
