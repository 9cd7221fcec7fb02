// The attention indexer on `mma.sync`, for FP8 and FP4, and for flat and paged keys.
//
// A block is persistent, and takes a stretch of the work as on Hopper (kernels/common/indexer/schedule.h). A job's
// queries stay in shared memory. Each warp streams its own strips of 32 keys into registers, and multiplies a strip by
// every head of every query. So a value is widened only once, warps meet only between jobs, and the heads and queries
// are run-time loops.
#pragma once

#include "kernels/portable/indexer/cleaner.cuh"
#include "kernels/portable/indexer/key_stream.cuh"
#include "kernels/portable/indexer/queries.cuh"
#include "kernels/ptx/control.cuh"

namespace gemmsmith::portable::indexer {

// Adds kHeadStep heads to `sums`, which are of keys g, g + 8, g + 16 and g + 24 in lane 4g + q.
template <const PortableIndexerConfig& config>
DEVICE_INLINE void add_heads(float (&sums)[4], const Strip<config>& strip, u32 operands, u32 weights) {
    constexpr int kGroups = kHeadStep / 8;
    float products[kGroups][2][4] = {};
#pragma unroll
    for (int step = 0; step < Strip<config>::kSteps; step += 2) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
            u32 heads[4];
            ptx::load_matrices(heads, operands + 128 * (group * config.operand_vectors() + 2 * step));
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                ptx::multiply<config.operands>(products[group][i % 2], strip.fragments[i % 2][step + i / 2],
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
            sums[i / 2] = fmaf(fmaxf(products[group][i / 4][i % 4], 0), pair[i % 2], sums[i / 2]);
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

template <const PortableIndexerConfig& config>
DEVICE_INLINE void score_strip(const PortableIndexerParams& params, const Strip<config>& strip, u32 key, int queries) {
    u32 operands = shared_address(indexer_memory) + params.layout.operands + 16 * lane_index();
    u32 weights = shared_address(indexer_memory) + params.layout.weights + 8 * (lane_index() % 4);
#pragma unroll 1
    for (int query = 0; query < queries; ++query) {
        float sums[4] = {};
#pragma unroll 1
        for (int head = 0; head < params.layout.heads; head += kHeadStep) {
            add_heads(sums, strip, operands, weights);
            operands += kHeadStep * 16 * config.operand_vectors();
            weights += kHeadStep * 4;
        }
        const float logit = total_of_quad(sums) * strip.scale;
        const QueryOutput output = control_of(params).outputs[query];
        const bool inside = key - output.first < static_cast<u32>(output.length);  // wraps before the window
        if (params.logit_type == DType::kFP32) {
            ptx::store_element_if<DType::kFP32>(inside, output.logits + i64{key} * 4, logit);
        } else {
            ptx::store_element_if<DType::kBF16>(inside, output.logits + i64{key} * 2, logit);
        }
    }
}

template <const PortableIndexerConfig& config>
DEVICE_INLINE void run_job(const PortableIndexerParams& params, const Item& job, int warp) {
    const int queries = smaller(params.layout.queries, params.windows.tokens - job.first_token);
    const u32 first_key = job.first_key + static_cast<u32>(warp * kStripKeys);
    const u32 end_key = smaller<u32>(job.end_key, job.first_key + static_cast<u32>(job.tiles) * kTileKeys);
    KeyStream<config> keys(params, job.request, first_key, end_key);
    __syncthreads();  // every warp is done with the last job's queries
    load_queries<config>(params, job, queries);
    __syncthreads();
#pragma unroll 1
    for (u32 key = first_key; key < end_key; key += KeyStream<config>::kTurnKeys) {
        Strip<config> strip;
        keys.take(strip);
        score_strip(params, strip, key + own_key(), queries);
    }
}

// The stages' padding stays zero from here on.
template <const PortableIndexerConfig& config>
DEVICE_INLINE void clear_stages(const PortableIndexerParams& params) {
#pragma unroll 1
    for (u32 vector = threadIdx.x; 16 * vector < params.layout.key_scales; vector += config.threads()) {
        shared_at<uint4>(0)[vector] = {};
    }
}

template <const PortableIndexerConfig& config>
DEVICE_INLINE void compute_logits(const PortableIndexerParams& params) {
    const int warp = warp_index();
    if (params.head_size < config.head_size) {
        clear_stages<config>(params);
    }
    auto& control = control_of(params);
    const Items items(params.windows, params.layout.queries);
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    find_bounds<config.threads()>(params, items, warp, control.warp_costs, control.bounds);
    items.for_each_job(control.bounds[0], control.bounds[1],
                       [&](const Item& job) { run_job<config>(params, job, warp); });

    // Warps that finish early clean while the others still multiply.
    if (params.logits.cleans) {
        const int blocks = static_cast<int>(gridDim.x);
        const int cleaner = warp * blocks + static_cast<int>(blockIdx.x);
        if (params.logit_type == DType::kFP32) {
            clean<DType::kFP32>(params, cleaner, config.warps * blocks);
        } else {
            clean<DType::kBF16>(params, cleaner, config.warps * blocks);
        }
    }
}

}  // namespace gemmsmith::portable::indexer
