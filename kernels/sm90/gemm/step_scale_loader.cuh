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
        const int count = ceil_div(smaller(kCount * kRows, kOfA ? tile.rows : params.schedule.n - tile.column), kRows);
        const int own = by_slot ? index_in_slot(lane_index()) : lane_index() / kSteps;
        const int index = is_packed_ && own >= count ? 0 : own;
        const int row = ((kOfA ? tile.row : tile.column) + index * kRows) >> (kRows == 1 ? 0 : params.step_scales.b_row_shift);
        from_ = scales_.at(tile.group, row, tile.first_block) + (by_slot ? 0 : lane_index() % kSteps) * step_stride_;
        slot_ = opaque(by_slot ? 4 * lane_index() : lane_index() % kSteps * kStepBytes + 4 * slot_of(index ^ kSwap));
        left_ = count - index;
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

    // Rows past the edge repeat one before it, since stale words would make the unpacking take its slow path.
    DEVICE_INLINE void copy_words(u32 to, int steps) const {
        const u8* from = from_;
#pragma unroll
        for (int first = 0; first < kCount; first += 32) {
            if (first + lane_index() < kCount) {
                ptx::copy_bytes_async(to + 4 * first, from, left_ > 0 ? steps : 0);
            }
            if (first + 32 < left_) {
                from += 32 * scales_.row_stride;
            }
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

// A lane's share of the kCount words that one operand has in a stage.
template <const GemmConfig& config, int kCount>
class PackedStepScales {
public:
    DEVICE_INLINE PackedStepScales(u32 first, bool is_packed) : first_(first + 4 * kVector * lane_index()) {
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
            words_[round][0] = words_[round][kVector - 1] = __uint_as_float(kOnes);
            if (is_packed && exists(round)) {
                ptx::load_shared<kVector>(words_[round], first_ + kRoundBytes * round);
            }
        }
    }

    // Returns whether the scales are *moderate*: from 2^-63 to 2^64. Those take half the instructions.
    DEVICE_INLINE bool unpack() const {
        u32 differing = ~0U;  // the two top bits of each byte
#pragma unroll
        for (int i = 0; i < kRounds * kVector; ++i) {
            const u32 word = __float_as_uint(words_[i / kVector][i % kVector]);
            differing &= word ^ word << 1;
        }
        const bool is_moderate = uniform((~differing & 0x80808080) == 0);
        if (is_moderate) {
            write([](u32 word, int step) { return (step < 3 ? word << (23 - 8 * step) : word >> 1) & 0x7f800000; });
        } else {
            write([](u32 word, int step) { return unpacked_scale(word, step); });
        }
        return is_moderate;
    }

private:
    static constexpr int kVector = kCount >= 64 ? 2 : 1;
    static constexpr int kRounds = ceil_div(kCount, 32 * kVector);
    static constexpr int kRoundBytes = 4 * 32 * kVector;
    static constexpr int kStepBytes = StageLayout(config).step_bytes;
    static constexpr u32 kOnes = 0x7f7f7f7f;

    DEVICE_INLINE static bool exists(int round) { return kVector * (32 * round + lane_index()) < kCount; }

    DEVICE_INLINE void write(const auto& bits_of) const {
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
#pragma unroll
            for (int step = 0; step < kScalesPerWord; ++step) {
                const u32 to = first_ + kRoundBytes * round + kStepBytes * step;
                const float first = __uint_as_float(bits_of(__float_as_uint(words_[round][0]), step));
                const float last = __uint_as_float(bits_of(__float_as_uint(words_[round][kVector - 1]), step));
                if (exists(round)) {
                    kVector == 1 ? ptx::store_shared(to, first) : ptx::store_shared(to, first, last);
                }
            }
        }
    }

    u32 first_;
    float words_[kRounds][kVector];
};

// The spare warp is also the watchdog, so its waits here have the same deadline.
template <const GemmConfig& config>
DEVICE_INLINE void unpack_step_scales(const GemmParams& params, const Watchdog& watchdog) {
    constexpr StageLayout kLayout{config};
    const StepScaleFormats formats = params.step_scales;
    TileQueue queue(params);
    StageRing<config> ring(params);
    for (int blocks = queue.peek().blocks; blocks >= 0; blocks = queue.peek().blocks) {
        queue.pop();
#pragma unroll 1
        for (blocks = uniform(blocks) + config.c_stages(); blocks > 0; --blocks) {
            watchdog.wait(ring.copied(), ring.parity());
            const PackedStepScales<config, config.tiling.m()> a(ring.header() + kLayout.a_scales, formats.a_packed);
            const PackedStepScales<config, config.segments()> b(ring.header() + kLayout.b_scales, formats.b_packed);
            const bool is_a_moderate = formats.a_packed && a.unpack();
            const bool is_b_moderate = formats.b_packed && b.unpack();
            if (config.applies_scales_in_turn() && lane_index() == 0) {
                const bool is_right_moderate = config.tiling.swap_ab() ? is_a_moderate : is_b_moderate;
                ptx::store_shared(ring.header() + kLayout.moderate, is_right_moderate ? 1.0F : 0.0F);
            }
            ring.full().arrive_if(true);
            ring.advance();
        }
    }
}

}  // namespace gemmsmith::sm90
