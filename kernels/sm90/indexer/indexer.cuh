// The attention indexer on Hopper, for flat and for paged keys:
//
//     logits[query, key] = scale[key] * sum over heads of weight[query, head] * relu(dot(query[head], key))
//
// CTAs are persistent. Each first finds its range of the work (kernels/common/indexer/schedule.h). Its warps are:
//
//     query loader   fills a ring of one or two buffers with each segment's queries and weights
//     key loader     fills a ring of stages with the segment's tiles of keys; two warps for small pages
//     cleaners       the other producer warps, which write -inf outside the windows. The last is also the watchdog
//     consumers      multiply, sum the heads and store
//
// In both rings a slot's `full` mbarrier completes when its data has landed, and `empty` when all its readers are done.
#pragma once

#include "kernels/generic/indexer/clean_logits.cuh"
#include "kernels/generic/watchdog.cuh"
#include "kernels/sm90/indexer/consumer.cuh"
#include "kernels/sm90/indexer/key_loader.cuh"
#include "kernels/sm90/indexer/query_loader.cuh"

namespace gemmsmith::sm90::indexer {

template <const IndexerConfig& config>
DEVICE_INLINE void set_up(const IndexerParams& params, int warp) {
    constexpr IndexerTiling kTiling = config.tiling;
    constexpr IndexerBuffering kBuffering{config};
    auto& shared = Shared<config>::get();
    for (int stage = warp; stage < kBuffering.stages; stage += kTiling.threads() / 32) {
        barrier_at(shared.key_headers[stage].full).init(KeyLoader<config>::kArrivals);
        barrier_at(shared.key_headers[stage].empty).init(kTiling.consumer_warps() / kTiling.key_splits());
    }
    if (warp < kBuffering.query_buffers) {
        barrier_at(shared.query_headers[warp].full).init(1);
        barrier_at(shared.query_headers[warp].empty).init(kTiling.consumer_warps());
    }
    if (warp == kTiling.consumer_warps()) {
        barrier_at(shared.finished).init(kTiling.consumer_warps());
        if (params.windows.keys > 0) {
            ptx::prefetch_map(params.queries);
        }
        if (params.windows.keys > 0 && config.source != KeySource::kSmallPages) {
            ptx::prefetch_map(params.keys);
        }
    }
    ptx::publish_barriers();
}

// Does the PDL wait, and leaves the CTA's bounds in shared memory.
//
// A decoding step would spend its first microseconds on a chain of loads: lengths, pages, keys. So it follows that
// chain while the previous kernel still runs, and prefetches into L2. That kernel may yet change any of it,
// which is safe, since every value is clamped. Only the bounds are kept, and only if every item's cost still holds.
template <const IndexerConfig& config>
DEVICE_INLINE void find_work_range(const IndexerParams& params, int warp) {
    constexpr int kThreads = config.tiling.threads();
    auto& shared = Shared<config>::get();
    const auto items = items_of<config>(params);
    const auto find_bounds = [&] {
        return generic::indexer::find_bounds<kThreads>(params, items, warp, shared.warp_costs, shared.bounds);
    };
    if (config.source == KeySource::kPages && params.early_tiles > 0 && items.size() <= kThreads) {
        const i64 early_cost = find_bounds();
        if (warp == config.tiling.consumer_warps()) {
            QueryLoader<config>(params).prefetch();
        } else if (warp == config.tiling.consumer_warps() + 1) {
            KeyLoader<config>(params, 0).prefetch();
        }
        __syncwarp();
        ptx::pdl_wait_then_trigger(params.pdl_trigger);
        const int item = static_cast<int>(threadIdx.x);
        if (!__syncthreads_or(item < items.size() && items[item].cost() != early_cost)) {
            return;
        }
    } else {
        ptx::pdl_wait_then_trigger(params.pdl_trigger);
    }
    find_bounds();
}

template <const IndexerConfig& config>
DEVICE_INLINE void produce(const IndexerParams& params, int role, const Watchdog& watchdog) {
    constexpr int kLoaders = 1 + KeyLoader<config>::kWarps;
    constexpr int kCleaners = 4 - kLoaders;
    if (role == 0) {
        QueryLoader<config>(params).run();
    } else if (role < kLoaders) {
        KeyLoader<config>(params, role - 1).run();
    } else if (params.logits.cleans) {
        const int ctas = static_cast<int>(gridDim.x);
        generic::indexer::clean<config.logits>(params, (role - kLoaders) * ctas + static_cast<int>(blockIdx.x),
                                               kCleaners * ctas);
    }
    if (role == 3) {
        watchdog.watch();
    }
}

template <const IndexerConfig& config, typename Mma>
DEVICE_INLINE void compute_logits(const IndexerParams& params) {
    constexpr IndexerTiling kTiling = config.tiling;
    const int warp = warp_index();
    if (ptx::elect_one()) {
        set_up<config>(params, warp);
    }
    __syncwarp();
    find_work_range<config>(params, warp);

    const Watchdog watchdog{barrier_at(Shared<config>::get().finished), params.watchdog_ms};
    if (warp < kTiling.consumer_warps()) {
        ptx::grow_registers<kTiling.registers().consumer>();
        Consumer<config, Mma>(warp).run();
        watchdog.report_finished();
    } else {
        ptx::shrink_registers<kTiling.registers().producer>();
        produce<config>(params, warp - kTiling.consumer_warps(), watchdog);
    }
}

}  // namespace gemmsmith::sm90::indexer
