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

template <DType kSource>
DEVICE_INLINE void combine(const StepParams<Combination>& params) {
    constexpr int kBytes = bytes_of(kSource);
    constexpr int kPerVector = kVectorBytes / kBytes;
    constexpr int kVectors = kLaneColumns / kPerVector;
    constexpr int kRowsInFlight = kSource == DType::kBF16 ? 4 : 1;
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
            u32 lanes = __ballot_sync(kAllLanes, row >= 0 && row < step.rows);
#pragma unroll 1
            while (lanes != 0) {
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
