// The attention indexer on `mma.sync`, for FP8, MXFP8 and MXFP4, for flat and paged keys, and for sparse logits.
//
// CTAs are persistent, and each takes a range of the work (kernels/common/indexer/schedule.h). A segment's queries stay
// in shared memory. Each warp streams its own tiles of 32 keys into registers, and multiplies a tile by every head of
// every query. So a value is converted only once, warps synchronise only between segments, and the loops over heads and
// queries have run-time bounds.
#pragma once

#include "kernels/generic/indexer/clean_logits.cuh"
#include "kernels/portable/indexer/key_stream.cuh"
#include "kernels/portable/indexer/queries.cuh"
#include "kernels/ptx/control.cuh"

namespace gemmsmith::portable::indexer {

// Adds kHeadStep heads to `sums`, which are of keys g, g + 8, g + 16 and g + 24 in lane 4g + q.
template <const IndexerConfig& config>
DEVICE_INLINE void add_heads(float (&sums)[4], const WarpTile<config>& tile, u32 operands, u32 weights) {
    constexpr int kGroups = kHeadStep / 8;
    float dots[kGroups][2][4] = {};
#pragma unroll
    for (int step = 0; step < WarpTile<config>::kSteps; step += 2) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
            u32 heads[4];
            ptx::load_matrices(heads, operands + 128 * (group * config.operand_vectors() + 2 * step));
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                ptx::multiply<config.operands>(dots[group][i % 2], tile.fragments[i % 2][step + i / 2],
                                               {heads[i / 2 * 2], heads[i / 2 * 2 + 1]});
            }
        }
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
        float pair[2];
        ptx::load_shared<2>(pair, weights + 32 * group);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            sums[i / 2] = fmaf(fmaxf(dots[group][i / 4][i % 4], 0), pair[i % 2], sums[i / 2]);
        }
    }
}

// Adds up the sums of four neighbouring lanes. Each gets the total of its own_key().
DEVICE_INLINE float total_of_quad(const float (&sums)[4]) {
    const auto add_across = [](float low, float high, int bit) {
        const bool keeps_high = (lane_index() & bit) != 0;
        return (keeps_high ? high : low) + __shfl_xor_sync(kAllLanes, keeps_high ? low : high, bit);
    };
    return add_across(add_across(sums[0], sums[1], 1), add_across(sums[2], sums[3], 1), 2);
}

template <const IndexerConfig& config>
DEVICE_INLINE void score_tile(const IndexerParams& params, const WarpTile<config>& tile, u32 key, int queries) {
    u32 operands = shared_address(indexer_memory) + params.layout.operands + 16 * lane_index();
    u32 weights = shared_address(indexer_memory) + params.layout.weights + 8 * (lane_index() % 4);
#pragma unroll 1
    for (int query = 0; query < queries; ++query) {
        float sums[4] = {};
#pragma unroll 1
        for (int head = 0; head < params.layout.heads; head += kHeadStep) {
            add_heads(sums, tile, operands, weights);
            operands += kHeadStep * 16 * config.operand_vectors();
            weights += kHeadStep * 4;
        }
        const float logit = total_of_quad(sums) * tile.scale;
        const QueryOutput output = control_of(params).outputs[query];
        const bool inside = key - output.first < static_cast<u32>(output.length);  // wraps before the window
        if (params.logit_type == DType::kFP32) {
            ptx::store_element_if<DType::kFP32>(inside, output.logits + i64{key} * 4, logit);
        } else {
            ptx::store_element_if<DType::kBF16>(inside, output.logits + i64{key} * 2, logit);
        }
    }
}

template <const IndexerConfig& config>
DEVICE_INLINE void run_segment(const IndexerParams& params, const Item& segment, int warp) {
    const int queries = smaller(params.layout.queries, params.windows.tokens - segment.first_token);
    const u32 first_key = segment.first_key + static_cast<u32>(warp * kWarpTileKeys);
    const u32 end_key = smaller<u32>(segment.end_key, segment.first_key + static_cast<u32>(segment.tiles) * kTileKeys);
    KeyStream<config> keys(params, segment.request, first_key, end_key);
    __syncthreads();  // every warp is done with the last segment's queries
    load_queries<config>(params, segment, queries);
    __syncthreads();
#pragma unroll 1
    for (u32 key = first_key; key < end_key; key += KeyStream<config>::kCtaKeys) {
        WarpTile<config> tile;
        keys.take(tile);
        score_tile(params, tile, key + own_key(), queries);
    }
}

// Heads that are smaller than the kernel's are padded with zeros. No copy writes the padding, so it is cleared once.
template <const IndexerConfig& config>
DEVICE_INLINE void clear_stages(const IndexerParams& params) {
#pragma unroll 1
    for (u32 vector = threadIdx.x; 16 * vector < params.layout.key_scales; vector += config.threads()) {
        shared_at<uint4>(0)[vector] = {};
    }
}

template <const IndexerConfig& config>
DEVICE_INLINE void compute_logits(const IndexerParams& params) {
    const int warp = warp_index();
    if (params.head_size < config.head_size) {
        clear_stages<config>(params);
    }
    auto& control = control_of(params);
    const ItemList<generic::indexer::GlobalLoad<>> items(params.windows, params.layout.queries);
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    generic::indexer::find_bounds<config.threads()>(params, items, warp, control.warp_costs, control.bounds);
    items.for_each_segment(control.bounds[0], control.bounds[1],
                           [&](const Item& segment) { run_segment<config>(params, segment, warp); });

    // Warps that finish early clean the logits while the others still multiply.
    if (params.logits.cleans) {
        const int ctas = static_cast<int>(gridDim.x);
        const int cleaner = warp * ctas + static_cast<int>(blockIdx.x);
        if (params.logit_type == DType::kFP32) {
            generic::indexer::clean<DType::kFP32>(params, cleaner, config.warps * ctas);
        } else {
            generic::indexer::clean<DType::kBF16>(params, cleaner, config.warps * ctas);
        }
    }
}

}  // namespace gemmsmith::portable::indexer
