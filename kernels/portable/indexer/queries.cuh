// Puts a segment's queries into shared memory, as operands, with their weights and where their logits go.
#pragma once

#include "kernels/generic/indexer/work_range.cuh"
#include "kernels/portable/indexer/shared.cuh"

namespace gemmsmith::portable::indexer {

// Each thread loads 16-byte vectors, in the order of the shared-memory layout, with several loads in flight.
template <const IndexerConfig& config>
DEVICE_INLINE void load_query_values(const IndexerParams& params, int first_row, int queries) {
    constexpr int kAtOnce = config.is_mx() ? 2 : 4;
    constexpr int kVectors = config.vectors();
    const int total = queries * params.layout.heads * kVectors;
    const int vector = static_cast<int>(threadIdx.x / 8 % kVectors);
#pragma unroll 1
    for (int first = static_cast<int>(threadIdx.x); first < total; first += kAtOnce * config.threads()) {
        uint4 values[kAtOnce] = {};
        u32 scales[kAtOnce] = {};
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
            const u32 index = first + i * config.threads();
            const u32 place = index / (8 * kVectors) * 8 + index % 8;
            const i64 row = first_row + place / params.layout.heads;
            const int head = static_cast<int>(place % params.layout.heads);
            if (index < total && head < params.heads && 16 * vector < params.head_bytes) {
                values[i] = ptx::load_global_128(params.queries + row * params.query_stride +
                                                 head * params.head_stride + 16 * vector);
                if constexpr (config.is_mx()) {
                    const WeightParams& from = params.query_scales;
                    scales[i] = ptx::load_global_32(from.data + row * from.query_stride + head * from.head_stride);
                }
            }
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
            const u32 index = first + i * config.threads();
            if (index < total) {
                uint4* to = shared_at<uint4>(params.layout.operands) + index / 8 * 8 * config.widening() + index % 8;
                const u32 scale = scale_pair<config>(scales[i], vector, params.head_bytes);
                unrolled<config.widening()>([&](auto part) {
                    constexpr int kPart = part;
                    const auto widen = [&](u32 word) { return operand_word<config, kPart>(word, scale); };
                    to[8 * part] = {widen(values[i].x), widen(values[i].y), widen(values[i].z), widen(values[i].w)};
                });
            }
        }
    }
}

// All threads call it. Nothing is visible before the next barrier.
template <const IndexerConfig& config>
DEVICE_INLINE void load_queries(const IndexerParams& params, const Item& segment, int queries) {
    const int thread = static_cast<int>(threadIdx.x);
    const int first_row = segment.request * params.windows.tokens + segment.first_token;
    load_query_values<config>(params, first_row, queries);

    const WeightParams& weights = params.weights;
#pragma unroll 1
    for (int index = thread; index < queries * params.layout.heads; index += config.threads()) {
        const int head = index % params.layout.heads;
        const u8* from = weights.data + (first_row + index / params.layout.heads) * weights.query_stride;
        const u32 bits = head < params.heads ? ptx::load_bits(from + head * weights.head_stride, weights.type) : 0;
        shared_at<float>(params.layout.weights)[index] = ptx::to_float(bits, weights.type);
    }
    if (thread < queries) {
        const Span window =
            window_of(params.windows, segment.request, segment.first_token + thread, generic::indexer::GlobalLoad<>{});
        control_of(params).outputs[thread] = output_of(params.logits, params.logit_type, first_row + thread, window);
    }
}

}  // namespace gemmsmith::portable::indexer
