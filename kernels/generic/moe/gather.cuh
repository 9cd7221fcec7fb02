// Sorts the slots by expert, and copies each token to the rows of its slots.
//
// One CTA first counts the slots in shared memory, which gives each its position in its expert. That is a kernel of its
// own even for one token, because the first GEMM can then load weights while the gather runs.
// A token is read and quantised once, however many rows it has.
#pragma once

#include "kernels/common/ue8m0.h"
#include "kernels/generic/moe/rows.cuh"
#include "kernels/ptx/lanes.cuh"

namespace gemmsmith::generic::moe {

// The experts of kCount slots that lie `step` apart. Each batch of loads is issued before any is used.
template <int kCount>
DEVICE_INLINE void load_experts(const Routing& routing, u32 first, u32 step, int (&experts)[kCount]) {
    const u32 last = routing.slots() - 1;
    const TypedView& indices = routing.indices;
    // With one CTA at work, the divisions would take longer than the loads.
    const bool is_one_row = indices.row_stride == routing.top_k * indices.column_stride;
    i64 numbers[kCount];
    const auto load_numbers = [&](const auto& address_of) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            numbers[i] = ptx::load_integer(address_of(smaller(first + i * step, last)), indices.type);
        }
    };
    if (is_one_row) [[likely]] {
        load_numbers([&](u32 slot) { return indices.at(0, slot); });
    } else {
        load_numbers([&](u32 slot) { return indices.at(slot / routing.top_k, slot % routing.top_k); });
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
        experts[i] = first + i * step <= last && routing.is_known(numbers[i]) ? static_cast<int>(numbers[i]) : -1;
    }
    if (routing.expert_map.data == nullptr) {
        return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
        numbers[i] = ptx::load_integer(routing.expert_map.at(0, larger(experts[i], 0)), routing.expert_map.type);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
        experts[i] = experts[i] >= 0 && routing.is_local(numbers[i]) ? static_cast<int>(numbers[i]) : -1;
    }
}

DEVICE_INLINE void record_expert(const Routing& routing, int expert, int rows, int end) {
    routing.ends[expert] = end;
    if (routing.counts.data != nullptr) {
        atomicAdd(reinterpret_cast<int*>(routing.counts.at(0, expert)), rows);
    }
}

template <int kInFlight>
DEVICE_INLINE void place_slots(const Routing& routing, int* counts) {
#pragma unroll 1
    for (u32 first = threadIdx.x; first < static_cast<u32>(routing.slots()); first += kInFlight * kRouteThreads) {
        int experts[kInFlight];
        load_experts(routing, first, kRouteThreads, experts);
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
            if (experts[i] >= 0) {
                routing.places[first + i * kRouteThreads] = atomicAdd(&counts[experts[i]], 1);
            }
        }
    }
}

DEVICE_INLINE void route(const StepParams<Routing>& params) {
    __shared__ int counts[kMaxExperts];
    const Routing& routing = params.step;
    for (int expert = static_cast<int>(threadIdx.x); expert < routing.experts; expert += kRouteThreads) {
        counts[expert] = 0;
    }
    __syncthreads();
    ptx::pdl_wait_then_trigger(params.pdl_trigger);

    if (routing.slots() <= kRouteThreads) {
        place_slots<1>(routing, counts);
    } else {
        place_slots<8>(routing, counts);
    }
    __syncthreads();

    // Each warp adds up the experts before its own, so that none waits for another.
    int earlier = 0;
#pragma unroll 1
    for (int first = 32 * warp_index(); first < routing.experts; first += kRouteThreads) {
#pragma unroll 4
        for (int expert = larger(first - kRouteThreads, 0) + lane_index(); expert < first; expert += 32) {
            earlier += counts[expert];
        }
        const int expert = first + lane_index();
        const int rows = expert < routing.experts ? counts[expert] : 0;
        const int end = __reduce_add_sync(kAllLanes, earlier) + running_sum(rows);
        if (expert < routing.experts) {
            record_expert(routing, expert, rows, end);
        }
    }
}

// Lane i gets the row of the token's choice `first + i`, or -1 if it has none.
DEVICE_INLINE int row_of_slot(const Routing& routing, int token, int first) {
    const int slot = token * routing.top_k + smaller(first + lane_index(), routing.top_k - 1);
    const int place = ptx::load_global(routing.places[slot]);
    int expert[1];
    load_experts(routing, slot, 0, expert);
    const int start = expert[0] > 0 ? ptx::load_global(routing.ends[expert[0] - 1]) : 0;
    return expert[0] < 0 ? -1 : start + place;
}

DEVICE_INLINE LaneActivations load_token(const Activations& tokens, int token, int column) {
    const int count = tokens.columns - column;
    if (!tokens.is_quantised()) {
        return {{load_vector<2>(tokens.values, token, column, count),
                 load_vector<2>(tokens.values, token, column + 8, count - 8)},
                0};
    }
    const bool packed = tokens.scales.type == DType::kInt32;
    const int block = block_of(tokens, smaller(column, tokens.columns - 1));
    const u32 word = ptx::load_global_32(tokens.scales.at(token, packed ? block / kScalesPerWord : block));
    return {{load_vector<1>(tokens.values, token, column, count)},
            __uint_as_float(packed ? unpacked_scale(word, block % kScalesPerWord) : word)};
}

DEVICE_INLINE void record_slot(const Routing& routing, int token, int choice, int row) {
    routing.slot_rows[token * routing.top_k + choice] = row;
    if (row >= 0) {
        const u32 bits = ptx::load_bits(routing.weights.at(token, choice), routing.weights.type);
        routing.row_weights[row] = ptx::to_float(bits, routing.weights.type);
        if (routing.row_tokens != nullptr) {
            routing.row_tokens[row] = token;
        }
    }
}

DEVICE_INLINE void gather(const StepParams<Gather>& params) {
    const auto& step = params.step;
    const Routing& routing = step.routing;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    visit_chunks(routing.tokens, step.tokens.columns, [&](int token, int chunk) {
        const int column = chunk + kLaneColumns * lane_index();
        LaneActivations lane = load_token(step.tokens, token, column);
#pragma unroll 1
        for (int first = 0; first < routing.top_k; first += 32) {
            const bool has_slot = first + lane_index() < routing.top_k;
            const int row = row_of_slot(routing, token, first);
            if (first == 0 && step.rows.is_quantised() && !step.tokens.is_quantised()) {
                float values[kLaneColumns];
                widen<DType::kBF16>(lane.vectors[0], values);
                widen<DType::kBF16>(lane.vectors[1], values + 8);
                lane = encode(values, step.rows);
            }
#pragma unroll 1
            for (u32 lanes = __ballot_sync(kAllLanes, has_slot && row >= 0); lanes != 0; lanes &= lanes - 1) {
                const int to = __shfl_sync(kAllLanes, row, WarpLanes::lowest_bit(lanes));
                if (routing.row_tokens == nullptr) {
                    store_values(lane, step.rows, to, column);
                }
                store_scale(lane, step.rows, to, column);
            }
            if (chunk == 0 && has_slot) {
                record_slot(routing, token, first + lane_index(), row);
            }
        }
        if (routing.row_tokens != nullptr) {
            store_values(lane, step.rows, token, column);
        }
    });
}

}  // namespace gemmsmith::generic::moe
