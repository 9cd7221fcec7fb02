// How scales for blocks of 32 reach the consumers. A stage's header has a set of FP32 scales for each of its four
// *steps*, ordered as in scale_loader.cuh.
//
// Floats are copied straight to their places. A word of UE8M0 is copied to the place of its first step, and the spare
// warp unpacks it from there, once for all the consumers. Scales past the end of K become zeros, since a NaN there
// would spoil the zeros that TMA fills in.
#pragma once

#include "kernels/common/ue8m0.h"
#include "kernels/generic/watchdog.cuh"
#include "kernels/sm90/gemm/scale_loader.cuh"

namespace gemmsmith::sm90 {

// One lane's position in the scales of a or of b.
template <const GemmConfig& config, bool kOfA>
class StepScaleStream {
public:
    DEVICE_INLINE StepScaleStream(const GemmParams& params, const Tile& tile)
        : scales_(kOfA ? params.a_scales : params.b_scales),
          step_stride_(kOfA ? params.a_step_stride : params.b_step_stride),
          is_packed_(kOfA ? params.step_scales.a_packed : params.step_scales.b_packed) {
        const bool by_slot = is_packed_ || is_mn_major();
        const int index = by_slot ? index_in_slot(lane_index()) : lane_index() / kSteps;
        const int row = ((kOfA ? tile.row : tile.column) + index * kRows) >> (kRows == 1 ? 0 : params.step_scales.b_row_shift);
        const int rows = smaller(kCount * kRows, kOfA ? tile.rows : params.schedule.n - tile.column);
        from_ = scales_.at(tile.group, row, tile.first_block) + (by_slot ? 0 : lane_index() % kSteps) * step_stride_;
        slot_ = opaque(by_slot ? 4 * lane_index() : lane_index() % kSteps * kStepBytes + 4 * slot_of(index ^ kSwap));
        left_ = ceil_div(rows, kRows) - index;
    }

    // `steps` of the block lie within K.
    DEVICE_INLINE void copy_block(u32 to, int steps) {
        if (is_packed_) {
            copy_words(to + slot_, steps);
        } else if (is_mn_major()) {
            copy_mn_major_floats(to + slot_, steps);
        } else {
            copy_floats(to + slot_, steps);
        }
        from_ += scales_.column_stride;
    }

private:
    static constexpr int kSteps = ptx::kMmasPerBlock;
    static constexpr int kStepBytes = StageLayout(config).step_bytes;
    // A tile has kCount scales in each step, one for every kRows rows.
    static constexpr int kCount = kOfA ? config.tiling.m() : config.segments();
    static constexpr int kRows = kOfA ? 1 : config.segment_columns();
    static constexpr bool kLeft = kOfA != config.tiling.swap_ab();
    // Neighbours on the right change places, which puts each into the other register bank than its partial sums.
    static constexpr int kSwap = kRows == 1 && !kLeft ? 1 : 0;
    static_assert(kRows == 1 || kCount <= 8);

    DEVICE_INLINE static int index_in_slot(int slot) {
        return kRows == 1 ? row_of_scale_slot(config.tiling, kLeft, slot ^ kSwap) : slot;
    }

    static constexpr int slot_of(int index) {
        if (kRows > 1) {
            return index;
        }
        return kLeft ? index / 16 * 16 + index % 8 * 2 + index / 8 % 2 : right_scale_slot_of(config.tiling, index);
    }

    [[nodiscard]] DEVICE_INLINE bool is_mn_major() const {
        return kRows == 1 && kCount >= 32 && scales_.row_stride == sizeof(float);
    }

    // Rows past the edge get zeros, so that nothing stale decides whether the scales are moderate.
    DEVICE_INLINE void copy_words(u32 to, int steps) const {
        const u8* from = from_;
#pragma unroll
        for (int first = 0; first < kCount; first += 32) {
            if (first + 32 <= kCount || first + lane_index() < round_up(kCount, 2)) {
                ptx::copy_bytes_async(to + 4 * first, from, first < left_ ? steps : 0);
            }
            from += 32 * scales_.row_stride;
        }
    }

    // The consumers fill the issue slots, so the usual layout has a path whose offsets are constants.
    DEVICE_INLINE void copy_mn_major_floats(u32 to, int steps) const {
        const u8* from = from_;
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
#pragma unroll
            for (int first = 0; first < kCount; first += 32) {
                if (first < left_) {
                    ptx::copy_word_or_zeros_async(to + step * kStepBytes + 4 * first, from + 4 * first, step < steps);
                }
            }
            from += step_stride_;
        }
    }

    // Each copy takes all the steps of eight rows, which is few sectors in any layout.
    DEVICE_INLINE void copy_floats(u32 to, int steps) const {
        const int step = lane_index() % kSteps;
        const u8* from = from_;
#pragma unroll
        for (int first = 0; first < kCount; first += 8) {
            if (first < left_) {
                ptx::copy_word_or_zeros_async(to + 4 * slot_of(first), from, step < steps);
            }
            from += 8 * scales_.row_stride;
        }
    }

    const MatrixView& scales_;
    const i64& step_stride_;
    const bool& is_packed_;
    const u8* from_;
    u32 slot_;  // the offset of this lane's first scale in a header
    int left_;  // scales of a step, from this lane's first on
};

template <const GemmConfig& config>
DEVICE_INLINE void load_step_scales(const GemmParams& params) {
    constexpr StageLayout kLayout{config};
    TileQueue queue(params);
    StageRing<config> ring(params);
    const auto fill_stage = [&](const auto& copy) {
        ring.wait_until_empty();
        copy();
        (params.step_scales.has_packed() ? ring.copied() : ring.full()).arrive_after_copies();
        ring.advance();
    };

    ptx::pdl_wait();
    for (Tile tile = queue.copy_front(); tile.exists(); tile = queue.copy_front()) {
        queue.pop();
        StepScaleStream<config, true> a(params, tile);
        StepScaleStream<config, false> b(params, tile);
        const auto copy_block = [&](int steps) {
            fill_stage([&] {
                b.copy_block(ring.header() + kLayout.b_scales, steps);
                a.copy_block(ring.header() + kLayout.a_scales, steps);
            });
        };
        const bool is_cut = params.last_steps < ptx::kMmasPerBlock && tile.blocks > 0 &&
                            tile.first_block + tile.blocks == params.schedule.k_blocks;
#pragma unroll 1
        for (int blocks = tile.blocks - (is_cut ? 1 : 0); blocks > 0; --blocks) {
            copy_block(ptx::kMmasPerBlock);  // a constant halves the instructions
        }
        if (is_cut) {
            copy_block(params.last_steps);
        }
        unrolled<config.c_stages()>([&](auto /*stage*/) { fill_stage([] {}); });
    }
    ptx::wait_for_all_copies();
}

// Gives the bits of unpacked_scale, but for those of NaN, in fewer instructions.
DEVICE_INLINE float unpack_scale(u32 word, int step) {
    const u32 exponent = (step < 3 ? word << (23 - 8 * step) : word >> 1) & 0x7f800000;
    const float power = __uint_as_float(max(exponent, unpacked_scale(0, 0)));
    return fmaf(power, 0, power);  // turns byte 255 from infinity into NaN
}

// Sets the top bit of each byte from 232 on. A partial sum is below 2^23, so smaller scales keep it finite.
constexpr u32 huge_scales(u32 word) {
    return ((word & 0x7f7f7f7f) + 0x18181818) & word;
}

// The spare warp is also the watchdog, so its waits here have the same deadline.
template <const GemmConfig& config>
DEVICE_INLINE void unpack_step_scales(const GemmParams& params, const Watchdog& watchdog) {
    constexpr StageLayout kLayout{config};
    constexpr int kOfA = config.tiling.m();  // b's follow them
    constexpr int kCount = kOfA + config.segments();
    constexpr int kRounds = ceil_div(kCount, 64);
    const auto is_packed = [&](int round) {
        const int slot = 64 * round + 2 * lane_index();
        return !(config.tiling.experiment & 32) && (slot < kOfA ? params.step_scales.a_packed : params.step_scales.b_packed && slot < kCount);
    };
    const auto is_on_right = [](int round) { return config.tiling.swap_ab() ? 64 * round < kOfA : 64 * round + 64 > kOfA; };
    TileQueue queue(params);
    StageRing<config> ring(params);
    for (int blocks = queue.peek().blocks; blocks >= 0; blocks = queue.peek().blocks) {
        queue.pop();
#pragma unroll 1
        for (blocks += config.c_stages(); blocks > 0; --blocks) {
            watchdog.wait(ring.copied(), ring.parity());
            const u32 first = ring.header() + kLayout.a_scales + 8 * lane_index();
            float words[kRounds][2];
            u32 huge = 0;
#pragma unroll
            for (int round = 0; round < kRounds; ++round) {
                if (is_packed(round)) {
                    ptx::load_shared<2>(words[round], first + 4 * 64 * round);
                }
            }
#pragma unroll
            for (int round = 0; round < kRounds; ++round) {
                if (is_packed(round)) {
                    if (is_on_right(round)) {
                        huge |= huge_scales(__float_as_uint(words[round][0])) | huge_scales(__float_as_uint(words[round][1]));
                    }
#pragma unroll
                    for (int step = 0; step < kScalesPerWord; ++step) {
                        ptx::store_shared(first + 4 * 64 * round + step * kLayout.step_bytes,
                                          unpack_scale(__float_as_uint(words[round][0]), step),
                                          unpack_scale(__float_as_uint(words[round][1]), step));
                    }
                }
            }
            if constexpr (config.applies_scales_in_turn()) {
                const bool is_moderate = uniform((huge & 0x80808080) == 0);
                if (lane_index() == 0) {
                    ptx::store_shared(ring.header() + kLayout.moderate, is_moderate ? 1.0F : 0.0F);
                }
            }
            ring.full().arrive_if(true);
            ring.advance();
        }
    }
}

}  // namespace gemmsmith::sm90
