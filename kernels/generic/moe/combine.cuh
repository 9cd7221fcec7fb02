// Adds up each token's rows. One lane computes each sum, in the order of the slots, so the result is deterministic.
#pragma once

#include "kernels/generic/moe/rows.cuh"
#include "kernels/ptx/lanes.cuh"

namespace gemmsmith::generic::moe {

// Stores kCount adjacent sums, of which the first `count` are inside the row.
template <int kCount>
DEVICE_INLINE void store_sums(const float* sums, const TypedView& target, int token, int column, int count) {
    u8* to = target.at(token, column);
    const bool whole = target.has_vectors && count >= kCount;
    if (whole && target.type == DType::kFP32) {
#pragma unroll
        for (int i = 0; i < kCount; i += 4) {
            ptx::store_global_128(to + 4 * i, {__float_as_uint(sums[i]), __float_as_uint(sums[i + 1]),
                                               __float_as_uint(sums[i + 2]), __float_as_uint(sums[i + 3])});
        }
        return;
    }
    if constexpr (kCount == 8) {
        if (whole) {
            ptx::store_global_128(to, narrow(sums));
            return;
        }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
        ptx::store_element_if<DType::kFP32>(i < count && target.type == DType::kFP32, to, sums[i]);
        ptx::store_element_if<DType::kBF16>(i < count && target.type == DType::kBF16, to, sums[i]);
        to += target.column_stride;
    }
}

DEVICE_INLINE void add_bias(float (&values)[8], const Combination& step, int expert, float weight, int column) {
    float bias[8];
    load_eight(step.bias, expert, column, step.columns - column, bias);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        values[i] = fmaf(weight, bias[i], values[i]);
    }
}

template <DType kSource, bool kHasBias = false>
DEVICE_INLINE void combine(const StepParams<Combination>& params) {
    constexpr int kBytes = bytes_of(kSource);
    constexpr int kPerVector = kVectorBytes / kBytes;
    constexpr int kVectors = kLaneColumns / kPerVector;
    constexpr int kRowsInFlight = kSource == DType::kBF16 && !kHasBias ? 4 : 1;
    static_assert(!kHasBias || kPerVector == 8);
    const Combination& step = params.step;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    visit_chunks(step.tokens, step.columns, [&](int token, int chunk) {
        const auto column_of = [&](int vector) { return chunk + (32 * vector + lane_index()) * kPerVector; };
        float sums[kVectors][kPerVector] = {};
#pragma unroll 1
        for (int first = 0; first < step.top_k; first += 32) {
            const int choice = first + lane_index();
            const int row =
                choice < step.top_k ? static_cast<int>(ptx::load_global_32(step.slot_rows.at(token, choice))) : -1;
            const bool has_row = row >= 0 && row < step.rows;
            int expert = 0;
            float weight = 0;
            if (kHasBias && has_row) {
                weight = __uint_as_float(ptx::load_global_32(step.routed.weights + row));
                expert = step.routed.expert_of<WarpLanes>(row);
            }
            u32 lanes = __ballot_sync(kAllLanes, has_row);
#pragma unroll 1
            while (lanes != 0) {
                const int slot_lane = WarpLanes::lowest_bit(lanes);  // with a bias, of the one row in flight
                uint4 loaded[kRowsInFlight][kVectors];
#pragma unroll
                for (auto& vectors : loaded) {
                    const int source_row = __shfl_sync(kAllLanes, row, WarpLanes::lowest_bit(lanes));
#pragma unroll
                    for (int i = 0; i < kVectors; ++i) {
                        const int count = lanes == 0 ? 0 : step.columns - column_of(i);
                        vectors[i] = load_vector<kBytes>(step.source, source_row, column_of(i), count);
                    }
                    lanes &= lanes - 1;
                }
#pragma unroll
                for (const auto& vectors : loaded) {
#pragma unroll
                    for (int i = 0; i < kVectors; ++i) {
                        float values[kPerVector];
                        widen<kSource>(vectors[i], values);
                        if constexpr (kHasBias) {
                            add_bias(values, step, __shfl_sync(kAllLanes, expert, slot_lane),
                                     __shfl_sync(kAllLanes, weight, slot_lane), column_of(i));
                        }
#pragma unroll
                        for (int j = 0; j < kPerVector; ++j) {
                            sums[i][j] += values[j];
                        }
                    }
                }
            }
        }
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
            store_sums<kPerVector>(sums[i], step.target, token, column_of(i), step.columns - column_of(i));
        }
    });
}

}  // namespace gemmsmith::generic::moe
