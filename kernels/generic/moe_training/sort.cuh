// A stable counting sort of the slots by expert, in two kernels. The first counts each chunk's slots for each expert.
// In the second, a CTA adds up those counts to find where its chunk starts in each expert, and its warps then take
// their rows in turn.
#pragma once

#include "kernels/generic/moe/gather.cuh"
#include "kernels/generic/moe_training/params.h"

namespace gemmsmith::generic::moe {

constexpr int kSortWarps = kRouteThreads / 32;

// Calls visit(slot, group) in all threads, for each pass over a chunk. Past the last slot the group is -1.
template <typename Visit>
DEVICE_INLINE void visit_slots(const SlotSorting& step, int chunk, const Visit& visit) {
    const auto slots = static_cast<u32>(step.routing.slots());
    u32 first = static_cast<u32>(chunk * step.chunk_passes()) * kRouteThreads;
#pragma unroll 1
    for (int pass = 0; pass < step.chunk_passes() && first < slots; ++pass, first += kRouteThreads) {
        const u32 slot = first + threadIdx.x;
        int expert[1];
        load_experts(step.routing, slot, 0, expert);
        const int group = expert[0] < 0 ? step.routing.experts : expert[0];
        visit(static_cast<int>(slot), slot < slots ? group : -1);
    }
}

DEVICE_INLINE void count_slots(const StepParams<SlotSorting>& params) {
    __shared__ int counts[kMaxExperts + 1];
    const SlotSorting& step = params.step;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
#pragma unroll 1
    for (int chunk = static_cast<int>(blockIdx.x); chunk < step.chunks(); chunk += static_cast<int>(gridDim.x)) {
        for (int group = static_cast<int>(threadIdx.x); group < step.groups(); group += kRouteThreads) {
            counts[group] = 0;
        }
        __syncthreads();
        visit_slots(step, chunk, [&](int, int group) {
            if (group >= 0) {
                atomicAdd(&counts[group], 1);
            }
        });
        __syncthreads();
        for (int group = static_cast<int>(threadIdx.x); group < step.groups(); group += kRouteThreads) {
            step.chunk_counts[chunk * step.groups() + group] = counts[group];
        }
    }
}

// The sum of `value` over the threads before this one, plus `total`, which then grows by the sum over all.
DEVICE_INLINE int sum_before(int value, int& total) {
    __shared__ int warp_sums[kSortWarps];
    const int warp = warp_index();
    const int in_warp = running_sum(value);
    if (lane_index() == 31) {
        warp_sums[warp] = in_warp;
    }
    __syncthreads();
    const int warp_sum = warp_sums[lane_index()];
    __syncthreads();
    const int before = total + __reduce_add_sync(kAllLanes, lane_index() < warp ? warp_sum : 0);
    total += __reduce_add_sync(kAllLanes, warp_sum);
    return before + in_warp - value;
}

// Finds the chunk's first row in each group. The first chunk also records the experts' rows and tiles.
DEVICE_INLINE void find_first_rows(const SlotSorting& step, int chunk, int* first_rows) {
    int all_rows = 0;
    int all_tiles = 0;
#pragma unroll 1
    for (int first = 0; first < step.groups(); first += kRouteThreads) {
        const int group = first + static_cast<int>(threadIdx.x);
        int rows = 0;
        int in_earlier_chunks = 0;
        if (group < step.groups()) {
            int counts[kMostSortChunks / 2];
#pragma unroll 1
            for (int batch = 0; batch < step.chunks(); batch += kMostSortChunks / 2) {
#pragma unroll
                for (int i = 0; i < kMostSortChunks / 2; ++i) {  // all loads are issued before any is used
                    const int other = smaller(batch + i, step.chunks() - 1);
                    counts[i] = ptx::load_global(step.chunk_counts[other * step.groups() + group]);
                }
#pragma unroll
                for (int i = 0; i < kMostSortChunks / 2; ++i) {
                    rows += batch + i < step.chunks() ? counts[i] : 0;
                    in_earlier_chunks += batch + i < chunk ? counts[i] : 0;
                }
            }
        }
        const int start = sum_before(rows, all_rows);
        if (group < step.groups()) {
            first_rows[group] = start + in_earlier_chunks;
        }
        if (chunk == 0) {
            const bool is_expert = group < step.routing.experts;
            const int first_tile = sum_before(is_expert ? ceil_div(rows, kQuantizeTile) : 0, all_tiles);
            if (is_expert) {
                step.record_expert(group, {start, rows}, first_tile);
            }
        }
    }
    if (chunk == 0) {
        for (int tile = all_tiles + static_cast<int>(threadIdx.x); tile < step.most_tiles; tile += kRouteThreads) {
            step.tiles[tile] = {};
        }
    }
}

DEVICE_INLINE void place_slots(const StepParams<SlotSorting>& params) {
    __shared__ int next_rows[kMaxExperts + 1];
    const SlotSorting& step = params.step;
    const Routing& routing = step.routing;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
#pragma unroll 1
    for (int chunk = static_cast<int>(blockIdx.x); chunk < step.chunks(); chunk += static_cast<int>(gridDim.x)) {
        find_first_rows(step, chunk, next_rows);
        visit_slots(step, chunk, [&](int slot, int group) {
            const u32 peers = __match_any_sync(kAllLanes, group);
            const int leader = WarpLanes::lowest_bit(peers);
            const int warp = warp_index();
            int row = 0;
#pragma unroll 1
            for (int turn = 0; turn < kSortWarps; ++turn) {
                __syncthreads();
                if (turn == warp && lane_index() == leader && group >= 0) {
                    row = next_rows[group];
                    next_rows[group] = row + __popc(peers);
                }
            }
            row = __shfl_sync(kAllLanes, row, leader) + __popc(peers & ((1U << lane_index()) - 1));
            if (group >= 0) {
                const int token = slot / routing.top_k;
                const u32 bits = ptx::load_bits(routing.weights.at(token, slot % routing.top_k), routing.weights.type);
                routing.slot_rows[slot] = group < routing.experts ? row : -1;
                routing.row_tokens[row] = token;
                routing.row_weights[row] = ptx::to_float(bits, routing.weights.type);
            }
        });
    }
}

}  // namespace gemmsmith::generic::moe
