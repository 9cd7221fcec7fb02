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

// One lane's place in an operand's scales. It copies every 32nd row, or just one segment.
template <int kCount>
class ScaleStream {
public:
    DEVICE_INLINE ScaleStream(const ScaleParams& scales, const Tile& tile, int row, int rows_left)
        : scales_(scales),
          from_(scales.data + tile.group * scales.group_stride + row * scales.row_stride +
                tile.first_block * scales.block_stride),
          rows_left_(rows_left) {}

    DEVICE_INLINE void copy_block(u32 to) {
        const u8* from = from_;
#pragma unroll
        for (int first = 0; first < kCount; first += 32) {
            if (first < rows_left_) {
                ptx::copy_word_async(to + 4 * (first + lane_index()), from);
            }
            from += 32 * scales_.row_stride;
        }
        from_ += scales_.block_stride;
    }

private:
    const ScaleParams& scales_;
    const u8* from_;
    int rows_left_;
};

template <GemmConfig config>
DEVICE_INLINE auto stream_b_scales(const GemmParams& params, const Tile& tile) {
    const int columns = smaller(config.tiling.n(), params.schedule.n - tile.column);
    if constexpr (config.b_row_scales) {
        const int row = row_of_scale_slot(config.tiling, false, lane_index());
        return ScaleStream<config.tiling.n()>(params.b_scales, tile, tile.column + row, columns - row);
    } else {
        static_assert(config.segments() <= 32);
        const int column = lane_index() * config.segment_columns();
        return ScaleStream<1>(params.b_scales, tile, (tile.column + column) / kScaleRows, columns - column);
    }
}

template <GemmConfig config>
DEVICE_INLINE void load_scales(const GemmParams& params) {
    constexpr StageLayout kLayout{config};
    const int row = row_of_scale_slot(config.tiling, !config.tiling.skinny(), lane_index());
    TileQueue queue(params);
    StageRing<config> ring(params);

    ptx::wait_for_previous_kernel();
    if (params.head_start.trigger & 2) {
        ptx::let_next_kernel_start();
    }
    for (Tile tile = queue.peek(); tile.exists(); tile = queue.peek()) {
        queue.pop();
        ScaleStream<config.tiling.m()> a(params.a_scales, tile, tile.row + row, tile.rows - row);
        auto b = stream_b_scales<config>(params, tile);
#pragma unroll 1
        for (int block = 0; block < tile.blocks; ++block) {
            ring.wait_until_empty();
            b.copy_block(ring.header() + kLayout.b_scales);
            a.copy_block(ring.header() + kLayout.a_scales);
            ring.full().arrive_after_copies();
            ring.advance();
        }
    }
    ptx::wait_for_word_copies();
}

// The scales of a thread's two rows of the left operand.
DEVICE_INLINE void read_left_scales(float (&scales)[2], u32 from, int warp_row) {
    ptx::load_shared<2>(scales, from + 4 * warp_row + 8 * (lane_index() / 4));
}

// The scales of a thread's quarter of one piece's rows of the right operand.
template <Tiling tiling, int kRightPart>
DEVICE_INLINE void read_right_scales(float (&scales)[tiling.width / 4], u32 from) {
    constexpr int kVector = right_scale_vector(tiling);
    const u32 first = from + 4 * (kRightPart * tiling.width + lane_index() % 4 * kVector);
#pragma unroll
    for (int i = 0; i < tiling.width / 4; i += kVector) {
        ptx::load_shared<kVector>(scales + i, first + 16 * i);
    }
}

// scale_a * scale_b for each accumulator of one piece in the wide family: two rows by the piece's segments.
template <GemmConfig config, int kRightPart>
class WideFactors {
public:
    DEVICE_INLINE WideFactors(u32 header, int warp_row) {
        float rows[2];
        read_left_scales(rows, header + kLayout.a_scales, warp_row);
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
        float weight = 0;
        ptx::load_shared<1>(&weight, header + kLayout.b_scales + 4 * (warp_row / config.segment_columns()));
        read_right_scales<config.tiling, kRightPart>(products_, header + kLayout.a_scales);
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

    float products_[config.tiling.width / 4];
};

// The same where both operands have a scale for each row, so that no two accumulators share a product.
template <GemmConfig config, int kRightPart>
class OuterFactors {
public:
    DEVICE_INLINE OuterFactors(u32 header, int warp_row) {
        read_left_scales(rows_, header + kLayout.a_scales, warp_row);
        read_right_scales<config.tiling, kRightPart>(columns_, header + kLayout.b_scales);
    }

    DEVICE_INLINE float operator[](int accumulator) const {
        return rows_[accumulator / 2 % 2] * columns_[accumulator / 4 * 2 + accumulator % 2];
    }

private:
    static_assert(!config.tiling.skinny());
    static constexpr StageLayout kLayout{config};

    float rows_[2];
    float columns_[config.tiling.width / 4];
};

template <GemmConfig config, int kRightPart>
DEVICE_INLINE auto read_factors(u32 header, int warp_row) {
    if constexpr (config.b_row_scales) {
        return OuterFactors<config, kRightPart>(header, warp_row);
    } else if constexpr (config.tiling.skinny()) {
        return SkinnyFactors<config, kRightPart>(header, warp_row);
    } else {
        return WideFactors<config, kRightPart>(header, warp_row);
    }
}

}  // namespace gemmsmith::sm90
