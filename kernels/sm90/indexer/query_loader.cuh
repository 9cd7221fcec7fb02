// The warp that hands the consumers their segments: the queries, their weights and where the logits go.
#pragma once

#include "kernels/ptx/convert.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/indexer/shared.cuh"

namespace gemmsmith::sm90::indexer {

template <const IndexerConfig& config>
class QueryLoader {
public:
    DEVICE_INLINE explicit QueryLoader(const IndexerParams& params) : params_(params) {}

    DEVICE_INLINE void run() {
        for_each_segment<config>(params_, [&](const Item& segment) {
            barrier_at(header().empty).wait(ring_.parity ^ 1);
            load_values(segment);
            load_weights(segment);
            describe_outputs(segment);
            publish(segment, kTiling.groups() * config.tile_bytes(config.columns()));
        });
        barrier_at(header().empty).wait(ring_.parity ^ 1);
        publish(Item{}, 0);
    }

    // Prefetches the queries and weights of the CTA's first segment into L2.
    DEVICE_INLINE void prefetch() const {
        bool is_first = true;
        for_each_segment<config>(params_, [&](const Item& segment) {
            if (!is_first) {
                return;
            }
            is_first = false;
            for_each_box(segment, [&](u32 /*to*/, ptx::BoxOrigin at) { ptx::tma_prefetch(params_.queries, at); });
            const WeightParams& weights = params_.weights;
            const int token = smaller(segment.first_token + lane_index() / 4, params_.windows.tokens - 1);
            const int head = lane_index() % 4 * params_.heads / 4;
            ptx::prefetch_line(weights.data + row_of(segment, token) * weights.query_stride +
                               head * weights.head_stride);
        });
    }

private:
    static constexpr IndexerTiling kTiling = config.tiling;

    [[nodiscard]] DEVICE_INLINE auto& header() const { return Shared<config>::get().query_headers[ring_.slot]; }

    [[nodiscard]] DEVICE_INLINE int row_of(const Item& segment, int token) const {
        return segment.request * params_.windows.tokens + token;
    }

    [[nodiscard]] DEVICE_INLINE static int token_of(const Item& segment, int group, int quad) {
        return segment.first_token + group * kTiling.group_queries() + quad / kTiling.lanes;
    }

    // A TMA box is eight columns: the next two heads for each lane of a quad. Heads that do not exist arrive as zeros.
    template <typename Visit>
    DEVICE_INLINE void for_each_box(const Item& segment, const Visit& visit) const {
        constexpr int kBoxes = config.columns() / 8;
#pragma unroll 1
        for (int index = lane_index(); index < kTiling.groups() * config.chunks() * kBoxes; index += 32) {
            const int box = index % kBoxes;
            const int byte = index / kBoxes % config.chunks() * config.chunk_bytes();
            const int group = index / kBoxes / config.chunks();
            const u32 to = shared_address(Shared<config>::get().queries[ring_.slot][group]) +
                           config.offset_in_tile(config.columns(), 8 * box, byte);
            visit(to, {byte, kTiling.head_of(0, 2 * box), row_of(segment, token_of(segment, group, 0))});
        }
        __syncwarp();
    }

    DEVICE_INLINE void load_values(const Item& segment) const {
        for_each_box(segment, [&](u32 to, ptx::BoxOrigin at) {
            ptx::tma_load(to, params_.queries, at, barrier_at(header().full), CachePolicy::kNormal);
        });
    }

    // The warp fills 32 words at a time: 8 weights for each lane of a quad.
    DEVICE_INLINE void load_weights(const Item& segment) const {
        constexpr int kRounds = config.lane_heads / 8;
        const WeightParams& weights = params_.weights;
        const int quad = lane_index() / 4 % 4;
        const int first_index = lane_index() / 16 * 4 + lane_index() % 4;
#pragma unroll 1
        for (int group = 0; group < kTiling.groups(); ++group) {
            const int token = smaller(token_of(segment, group, quad), params_.windows.tokens - 1);
            const u8* from = weights.data + row_of(segment, token) * weights.query_stride +
                             kTiling.head_of(quad, first_index) * weights.head_stride;
            u32 bits[kRounds] = {};
#pragma unroll
            for (int round = 0; round < kRounds; ++round) {
                if (kTiling.head_of(quad, 8 * round + first_index) < params_.heads) {
                    bits[round] = ptx::load_bits(from, weights.type);
                }
                from += kTiling.head_of(0, 8) * weights.head_stride;
            }
#pragma unroll
            for (int round = 0; round < kRounds; ++round) {
                header().weights[group][2 * round + first_index / 4][quad][first_index % 4] =
                    0.5F * ptx::to_float(bits[round], weights.type);
            }
        }
    }

    DEVICE_INLINE void describe_outputs(const Item& segment) const {
        const int group = lane_index() / 4;
        const int quad = lane_index() % 4;
        if (group >= kTiling.groups()) {
            return;
        }
        const int token = token_of(segment, group, quad);
        const bool exists = token < params_.windows.tokens;
        const Span window = exists ? window_of(params_.windows, segment.request, token, Load<config>{}) : Span{};
        header().outputs[group][quad] = output_of(params_.logits, config.logits, row_of(segment, token), window);
    }

    DEVICE_INLINE void publish(const Item& segment, int bytes) {
        __syncwarp();
        if (lane_index() == 0) {
            header().first_key = segment.first_key;
            header().tiles = segment.tiles;
            barrier_at(header().full).arrive_expecting(bytes);
        }
        __syncwarp();
        ring_.advance();
    }

    const IndexerParams& params_;
    QueryPosition<config> ring_;
};

}  // namespace gemmsmith::sm90::indexer
