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

// One lane's sums, for one vector of a token's result. The whole warp adds the rows of 32 slots at a time: lane i has
// that of slot i as `own_row`.
template <DType kSource>
class LaneSums {
public:
    static constexpr int kCount = kVectorBytes / bytes_of(kSource);

    DEVICE_INLINE LaneSums(const Combination& step, int column) : step_(step), column_(column) {}

    // For rows of whole vectors. With few tokens the time is latency, so eight loads go out together.
    DEVICE_INLINE void add_in_batches(u32 own_row, int slots) {
        constexpr int kRowsInFlight = 8;
        const u8* from = step_.source.data + i64{column_} * bytes_of(kSource);
#pragma unroll 1
        for (int first = 0; first < slots; first += kRowsInFlight) {
            uint4 vectors[kRowsInFlight] = {};
            unrolled<kRowsInFlight>([&](auto i) {
                const u32 row = __shfl_sync(kAllLanes, own_row, first + i);
                if (exists(row) && column_ < step_.columns) {
                    vectors[i] = ptx::load_global_128(from + row * step_.source.row_stride);
                }
            });
#pragma unroll
            for (const uint4& vector : vectors) {
                float values[kCount];
                widen<kSource>(vector, values);
                add(values);
            }
        }
    }

    template <bool kHasBias>
    DEVICE_INLINE void add_one_by_one(u32 own_row) {
        int expert = 0;
        float weight = 0;
        if (kHasBias && exists(own_row)) {
            weight = __uint_as_float(ptx::load_global_32(step_.routed.weights + own_row));
            expert = step_.routed.expert_of<WarpLanes>(static_cast<int>(own_row));
        }
#pragma unroll 1
        for (u32 lanes = __ballot_sync(kAllLanes, exists(own_row)); lanes != 0; lanes &= lanes - 1) {
            const int lane = WarpLanes::lowest_bit(lanes);
            const int row = static_cast<int>(__shfl_sync(kAllLanes, own_row, lane));
            float values[kCount];
            widen<kSource>(load_vector<bytes_of(kSource)>(step_.source, row, column_, step_.columns - column_), values);
            if constexpr (kHasBias) {
                add_bias(values, step_, __shfl_sync(kAllLanes, expert, lane), __shfl_sync(kAllLanes, weight, lane),
                         column_);
            }
            add(values);
        }
    }

    DEVICE_INLINE void store(int token) const {
        store_sums<kCount>(sums_, step_.target, token, column_, step_.columns - column_);
    }

private:
    [[nodiscard]] DEVICE_INLINE bool exists(u32 row) const {
        return row < static_cast<u32>(step_.rows);
    }

    DEVICE_INLINE void add(const float (&values)[kCount]) {
        unrolled<kCount>([&](auto i) { sums_[i] += values[i]; });
    }

    const Combination& step_;
    int column_;
    float sums_[kCount] = {};
};

template <DType kSource, bool kHasBias = false>
DEVICE_INLINE void combine(const StepParams<Combination>& params) {
    constexpr int kCount = LaneSums<kSource>::kCount;
    const Combination& step = params.step;
    const bool takes_batches = !kHasBias && step.source.has_vectors && step.columns % kCount == 0;
    if (!step.constant_slot_rows) {
        ptx::pdl_wait_then_trigger(params.pdl_trigger);
    }
    visit_chunks<combined_columns(kSource)>(step.tokens, step.columns, [&](int token, int chunk) {
        LaneSums<kSource> sums(step, chunk + kCount * lane_index());
#pragma unroll 1
        for (int first = 0; first < step.top_k; first += 32) {
            const int choice = first + lane_index();
            const u32 row = choice < step.top_k ? ptx::load_relaxed_32(step.slot_rows.at(token, choice)) : ~0U;
            ptx::pdl_wait_then_trigger(params.pdl_trigger);
            if (takes_batches) [[likely]] {
                sums.add_in_batches(row, smaller(step.top_k - first, 32));
            } else {
                sums.template add_one_by_one<kHasBias>(row);
            }
        }
        sums.store(token);
    });
}

}  // namespace gemmsmith::generic::moe
