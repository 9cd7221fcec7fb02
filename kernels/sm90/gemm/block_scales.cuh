// A consumer thread's scales for one block of K. For each MMA subtile the mainloop calls `read` before its wgmmas, to
// load what no earlier subtile has loaded, `combine` while they run, and `add` afterwards to promote the result.
#pragma once

#include "kernels/sm90/gemm/accumulator.cuh"
#include "kernels/sm90/gemm/scale_loader.cuh"

namespace gemmsmith::sm90 {

// The scales of a thread's two rows of the left operand.
DEVICE_INLINE void read_left_scales(float (&scales)[2], u32 from, int warp_row) {
    ptx::load_shared<2>(scales, from + 4 * warp_row + 8 * (lane_index() / 4));
}

// Reads this thread's quarter of a run of scales. `first` is the address of its first.
template <int kVector, int kCount>
DEVICE_INLINE void read_scales(float (&scales)[kCount], u32 first) {
#pragma unroll
    for (int i = 0; i < kCount; i += kVector) {
        ptx::load_shared<kVector>(scales + i, first + 16 * i);
    }
}

// The scales of one MMA subtile's rows of the right operand.
template <Tiling tiling>
DEVICE_INLINE void read_right_scales(float (&scales)[tiling.width / 4], u32 from, int right_part) {
    constexpr int kVector = right_scale_vector(tiling);
    read_scales<kVector>(scales, from + 4 * (right_part * tiling.width + lane_index() % 4 * kVector));
}

// Which of the thread's left and right scales belong to an element of the accumulator.
constexpr int left_scale_of(int accumulator) {
    return accumulator / 2 % 2;
}

constexpr int right_scale_of(int accumulator) {
    return accumulator / 4 * 2 + accumulator % 2;
}

// The wide family: a scale for each row on the left, and for each segment on the right.
template <const GemmConfig& config>
class WideScales {
public:
    template <int kSubtile>
    DEVICE_INLINE void read(const auto& stage, int warp_row) {
        if constexpr (kSubtile == 0 && !config.has_column_scale()) {
#pragma unroll
            for (int i = 0; i < config.segments(); i += kVector) {
                ptx::load_shared<kVector>(segments_ + i, stage.header + kLayout.b_scales + 4 * i);
            }
        }
        if constexpr (kTiling.right_part(kSubtile) == 0) {
            read_left_scales(rows_, stage.a_scales(), warp_row + kTiling.left_part(kSubtile) * kMmaRows);
        }
    }

    template <int kSubtile>
    DEVICE_INLINE void combine() {
#pragma unroll
        for (int segment = segment_of(kSubtile, 0); segment <= segment_of(kSubtile, kTiling.width / 2 - 1); ++segment) {
            factors_[segment][0] = factor(0, segment);
            factors_[segment][1] = factor(1, segment);
            ptx::pin(factors_[segment]);
        }
    }

    template <int kSubtile>
    DEVICE_INLINE float add(float sum, float partial, int accumulator) const {
        return fmaf(partial, factors_[segment_of(kSubtile, accumulator)][left_scale_of(accumulator)], sum);
    }

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr StageLayout kLayout{config};
    static constexpr int kVector = config.segments() > 2 ? 4 : config.segments();

    static constexpr int segment_of(int subtile, int accumulator) {
        return (kTiling.right_part(subtile) * kTiling.width + accumulator / 4 * 8) / config.segment_columns();
    }

    // Without a copy, the two scales of a vector load would be tied to different register banks, and half the FFMAs of
    // the promotion would have a bank conflict.
    [[nodiscard]] DEVICE_INLINE float factor(int row, int segment) const {
        return config.has_column_scale() ? detached(rows_[row]) : rows_[row] * segments_[segment];
    }

    float rows_[2];
    float segments_[round_up(config.segments(), kVector)];
    float factors_[config.segments()][2];
};

// The swap-AB family: one scale for the warp's rows on the left, and one for each row on the right.
template <const GemmConfig& config>
class SwapABScales {
public:
    template <int kSubtile>
    DEVICE_INLINE void read(const auto& stage, int warp_row) {
        if constexpr (config.has_column_scale() || config.has_slots()) {
            weight_ = 1;  // the epilogue applies b's scale, or the prologue has
        } else {
            ptx::load_shared<1>(&weight_, stage.header + kLayout.b_scales + 4 * (warp_row / config.segment_columns()));
        }
        read_right_scales<kTiling>(factors_, stage.a_scales(), 0);
    }

    template <int kSubtile>
    DEVICE_INLINE void combine() {
#pragma unroll
        for (float& factor : factors_) {
            factor *= weight_;
        }
        ptx::pin(factors_);
    }

    template <int kSubtile>
    DEVICE_INLINE float add(float sum, float partial, int accumulator) const {
        return fmaf(partial, factors_[right_scale_of(accumulator)], sum);
    }

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr StageLayout kLayout{config};
    static_assert(kTiling.subtiles() == 1);

    float weight_;
    float factors_[kTiling.width / 4];
};

// Weight gradients: a scale for each row on both sides, so no two accumulators share a product of scales. Applying one
// after the other costs as many instructions as forming that product, and reads fewer registers.
template <const GemmConfig& config>
class OuterScales {
public:
    template <int kSubtile>
    DEVICE_INLINE void read(const auto& stage, int warp_row) {
        if constexpr (kTiling.right_part(kSubtile) == 0) {
            read_left_scales(rows_, stage.a_scales(), warp_row + kTiling.left_part(kSubtile) * kMmaRows);
        }
        if constexpr (kTiling.left_part(kSubtile) == 0) {
            read_right_scales<kTiling>(columns_, stage.header + kLayout.b_scales, kTiling.right_part(kSubtile));
        }
    }

    template <int kSubtile>
    DEVICE_INLINE void combine() const {}

    // The first step is an FMA with zero and not a multiplication, since only FMAs are patched to yield to other warps'
    // wgmmas (src/backends/sm90/cubin_patch.h).
    template <int kSubtile>
    DEVICE_INLINE float add(float sum, float partial, int accumulator) const {
        const float by_row = fmaf(partial, rows_[left_scale_of(accumulator)], 0.0F);
        return fmaf(by_row, columns_[right_scale_of(accumulator)], sum);
    }

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr StageLayout kLayout{config};
    static_assert(!kTiling.swap_ab());

    float rows_[2];
    float columns_[kTiling.width / 4];
};

template <const GemmConfig& config>
DEVICE_INLINE auto make_block_scales() {
    static_assert(config.tiling.left_parts == 1 || config.tiling.right_parts == 1);
    if constexpr (config.b_row_scales()) {
        return OuterScales<config>{};
    } else if constexpr (config.tiling.swap_ab()) {
        return SwapABScales<config>{};
    } else {
        return WideScales<config>{};
    }
}

template <const GemmConfig& config>
using BlockScales = decltype(make_block_scales<config>());

}  // namespace gemmsmith::sm90
