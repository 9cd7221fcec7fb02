// How scales reach the consumers. One warp copies them into each stage's header a word at a time, so they may have any
// strides, and puts them in the order in which a consumer thread wants them. Scales of rows past the edge are not
// copied: whatever the header holds for them only reaches results that are never stored.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace gemmsmith::sm90 {

// Scales of the right operand that a thread reads at once.
constexpr int right_scale_vector(const Tiling& tiling) {
    return tiling.width % 16 == 0 ? 4 : 2;
}

// The row whose scale is word `slot` of a header. On the left a thread needs rows r and r + 8. On the right it needs
// two neighbouring rows out of every eight.
constexpr int row_of_scale_slot(const Tiling& tiling, bool left, int slot) {
    const int within = slot % 16;
    if (left) {
        return slot - within + within / 2 + within % 2 * 8;
    }
    if (right_scale_vector(tiling) == 4) {
        return slot - within + within / 4 * 2 + within / 2 % 2 * 8 + within % 2;
    }
    return slot;
}

template <GemmConfig config>
DEVICE_INLINE void load_scales(const GemmParams& params) {
    constexpr StageLayout kLayout{config};
    constexpr Tiling kTiling = config.tiling;
    static_assert(config.segments() <= 32);
    const int lane = lane_index();
    const int row = row_of_scale_slot(kTiling, !kTiling.skinny(), lane);
    TileQueue queue(params);
    StageRing<config> ring(params);

    ptx::wait_for_previous_kernel();
    if (params.head_start.trigger & 2) {
        ptx::let_next_kernel_start();
    }
    for (Tile tile = queue.peek(); tile.exists(); tile = queue.peek()) {
        queue.pop();
        const int column = tile.column + lane * config.segment_columns();
        const bool loads_b = lane < config.segments() && column < params.schedule.n;
        const u8* a_scale = params.a_scales.data + (tile.row + row) * params.a_scales.row_stride +
                            tile.first_block * params.a_scales.block_stride;
        const u8* b_scale = params.b_scales.data + column / kScaleRows * params.b_scales.row_stride +
                            tile.first_block * params.b_scales.block_stride;
#pragma unroll 1
        for (int block = 0; block < tile.blocks; ++block) {
            ring.wait_until_empty();
            const u32 slot = ring.header() + 4 * lane;
            if (loads_b) {
                ptx::copy_word_async(slot + kLayout.b_scales, b_scale);
            }
            const u8* from = a_scale;
#pragma unroll
            for (int first = 0; first < kTiling.m(); first += 32) {
                if (first + row < tile.rows) {
                    ptx::copy_word_async(slot + kLayout.a_scales + 4 * first, from);
                }
                from += 32 * params.a_scales.row_stride;
            }
            ring.full().arrive_after_copies();
            ring.advance();
            a_scale += params.a_scales.block_stride;
            b_scale += params.b_scales.block_stride;
        }
    }
    ptx::wait_for_word_copies();
}

// scale_a * scale_b for each accumulator of one piece in the wide family: two rows by the piece's segments.
template <GemmConfig config, int kRightPart>
class WideFactors {
public:
    DEVICE_INLINE WideFactors(u32 header, int warp_row) {
        float rows[2];
        ptx::load_shared<2>(rows, header + kLayout.a_scales + 4 * warp_row + 8 * (lane_index() / 4));
        constexpr int kVector = kSegments > 2 ? 4 : 1;
        constexpr int kFirstRead = kFirstSegment / kVector * kVector;
        float segments[round_up(kFirstSegment + kSegments, kVector)];
#pragma unroll
        for (int i = kFirstRead; i < kFirstSegment + kSegments; i += kVector) {
            ptx::load_shared<kVector>(segments + i, header + kLayout.b_scales + 4 * i);
        }
#pragma unroll
        for (int i = 0; i < 2 * kSegments; ++i) {
            products_[i] = rows[i % 2] * segments[kFirstSegment + i / 2];
        }
        ptx::pin(products_);
    }

    DEVICE_INLINE float operator[](int accumulator) const {
        const int segment = (kFirstColumn + accumulator / 4 * 8) / config.segment_columns() - kFirstSegment;
        return products_[2 * segment + accumulator / 2 % 2];
    }

private:
    static constexpr StageLayout kLayout{config};
    static constexpr int kFirstColumn = kRightPart * config.tiling.width;
    static constexpr int kFirstSegment = kFirstColumn / config.segment_columns();
    static constexpr int kSegments =
        ceil_div(kFirstColumn + config.tiling.width, config.segment_columns()) - kFirstSegment;

    float products_[2 * kSegments];
};

// The same in the skinny family, where a piece has one scale of b and a thread sees a quarter of a's rows.
template <GemmConfig config, int kRightPart>
class SkinnyFactors {
public:
    DEVICE_INLINE SkinnyFactors(u32 header, int warp_row) {
        constexpr int kVector = right_scale_vector(config.tiling);
        float weight = 0;
        ptx::load_shared<1>(&weight, header + kLayout.b_scales + 4 * (warp_row / config.segment_columns()));
        const u32 tokens =
            header + kLayout.a_scales + 4 * (kRightPart * config.tiling.width + lane_index() % 4 * kVector);
#pragma unroll
        for (int i = 0; i < kCount; i += kVector) {
            ptx::load_shared<kVector>(products_ + i, tokens + 16 * i);
        }
#pragma unroll
        for (float& product : products_) {
            product *= weight;
        }
        ptx::pin(products_);
    }

    DEVICE_INLINE float operator[](int accumulator) const {
        return products_[accumulator / 4 * 2 + accumulator % 2];
    }

private:
    static constexpr StageLayout kLayout{config};
    static constexpr int kCount = config.tiling.width / 4;

    float products_[kCount];
};

template <GemmConfig config, int kRightPart>
DEVICE_INLINE auto read_factors(u32 header, int warp_row) {
    if constexpr (config.tiling.skinny()) {
        return SkinnyFactors<config, kRightPart>(header, warp_row);
    } else {
        return WideFactors<config, kRightPart>(header, warp_row);
    }
}

}  // namespace gemmsmith::sm90
