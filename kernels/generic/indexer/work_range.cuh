// Finds a CTA's range of the indexer's work (kernels/common/indexer/schedule.h). Every CTA adds up the whole list of
// items. That takes no longer than reading a schedule that another kernel made, and it can never be stale.
#pragma once

#include "kernels/common/indexer/params.h"
#include "kernels/common/indexer/schedule.h"
#include "kernels/ptx/lanes.cuh"

namespace gemmsmith::generic::indexer {

// Relaxed loads are for a kernel that also reads the same words before its PDL wait.
template <bool kRelaxed = false>
struct GlobalLoad {
    DEVICE_INLINE int operator()(const int& from) const {
        return static_cast<int>(kRelaxed ? ptx::load_relaxed_32(&from) : ptx::load_global_32(&from));
    }
};

// Leaves the start and end of the CTA's range in `bounds`, which is in shared memory like `warp_costs`. All threads
// call it and end at a barrier. Each sums the cost of a few consecutive items, and returns that sum. It is on every
// call's critical path, so warps without items skip the work and leave the issue slots to the others.
template <int kThreads>
DEVICE_INLINE i64 find_bounds(const IndexerCommonParams& params, const auto& items, int warp, i64* warp_costs,
                              ListPosition (&bounds)[2]) {
    const int run = ceil_div(items.size(), kThreads);
    const int warps = ceil_div<u32>(items.size(), 32 * run);
    const int first = smaller(static_cast<int>(threadIdx.x) * run, items.size());
    const int end = first + smaller(run, items.size() - first);

    i64 own = 0;
    i64 before = 0;
    if (warp < warps) {
        own = items.cost_of(first, end);
        const i64 through_own = running_sum(own);
        before = through_own - own;
        if (lane_index() == 31) {
            warp_costs[warp] = through_own;
        }
    }
    __syncthreads();

    if (warp < warps) {
        i64 total = 0;
#pragma unroll 1
        for (int other = 0; other < warps; ++other) {
            before += other == warp ? total : 0;
            total += warp_costs[other];
        }
        const auto share = static_cast<i64>(__umul64hi(total, params.ctas_reciprocal) + 1);
#pragma unroll 1
        for (int side = 0; side < 2; ++side) {
            const i64 bound = share * (blockIdx.x + side);
            if (bound >= before && bound < before + own) {
                bounds[side] = items.position_after(first, end, bound - before);
            } else if (bound >= total && threadIdx.x == 0) {
                bounds[side] = items.end();
            }
        }
    }
    __syncthreads();
    return own;
}

}  // namespace gemmsmith::generic::indexer
