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
        const int row =
            ((kOfA ? tile.row : tile.column) + index * kRows) >> (kRows == 1 ? 0 : params.step_scales.b_row_shift);
        from_ = scales_.at(tile.group, row, tile.first_block) + (by_slot ? 0 : lane_index() % kSteps) * step_stride_;
        slot_ = opaque(by_slot ? 4 * lane_index() : lane_index() % kSteps * kStepBytes + 4 * slot_of(index));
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
    static_assert(kRows == 1 || kCount <= 8);

    DEVICE_INLINE static int index_in_slot(int slot) {
        return kRows == 1 ? row_of_scale_slot(config.tiling, kLeft, slot) : slot;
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

// Unpacks the words of a stage, in which b's follow a's. A lone warp beside the mainloop needs about four cycles for an
// instruction and far more for a branch, so lanes that have no word unpack the spare one.
template <const GemmConfig& config>
class StepScaleUnpacker {
public:
    DEVICE_INLINE explicit StepScaleUnpacker(StepScaleFormats formats) {
        const int first = formats.a_packed ? 0 : config.tiling.m();
        const int end = formats.b_packed ? kCount : config.tiling.m();
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
            const int slot = first + kVector * (32 * round + lane_index());
            offsets_[round] = opaque(slot < end ? 4 * slot : kSpare);
        }
        has_one_round_ = end - first <= 32 * kVector;
    }

    DEVICE_INLINE void unpack(u32 header) const {
        if (kIsLarge && has_one_round_) {
            unpack_rounds<1>(header + kLayout.a_scales);
        } else {
            unpack_rounds<kRounds>(header + kLayout.a_scales);
        }
    }

private:
    static constexpr StageLayout kLayout{config};
    static constexpr int kCount = config.tiling.m() + config.segments();
    static constexpr bool kIsLarge = kCount > 96;
    static constexpr int kVector = kIsLarge ? 2 : 1;
    static constexpr int kRounds = ceil_div(kCount, 32 * kVector);
    static constexpr u32 kSpare = kLayout.step_bytes - kSpareScaleBytes;

    // Where there are many words, it pays to look for the usual case that all bytes are from 64 to 191.
    template <int kUsed>
    DEVICE_INLINE void unpack_rounds(u32 first) const {
        float words[kUsed][kVector];
        u32 differing = ~0U;  // the two top bits of each byte
        unrolled<kUsed>([&](auto round) { ptx::load_shared<kVector>(words[round], first + offsets_[round]); });
#pragma unroll
        for (int i = 0; i < kUsed * kVector; ++i) {
            const u32 word = __float_as_uint(words[i / kVector][i % kVector]);
            differing &= (word ^ word << 1) | (is_spare(i) ? ~0U : 0);
        }
        if (kIsLarge && uniform((~differing & 0x80808080) == 0)) {
            write(words, first, [](float power) { return power; });
        } else {
            // Byte 0 is subnormal, and byte 255 is NaN and not infinity.
            write(words, first, [](float power) { return fmaf(power, 0, fmaxf(power, 0x1p-127F)); });
        }
    }

    // With an odd count, the last word of a vector is not one of b's.
    [[nodiscard]] DEVICE_INLINE bool is_spare(int word) const {
        return offsets_[word / kVector] + 4 * (word % kVector) >= 4 * kCount;
    }

    template <int kUsed>
    DEVICE_INLINE void write(const float (&words)[kUsed][kVector], u32 first, const auto& correct) const {
#pragma unroll
        for (int round = 0; round < kUsed; ++round) {
#pragma unroll
            for (int step = 0; step < kScalesPerWord; ++step) {
                const auto scale = [&](int i) {
                    const u32 word = __float_as_uint(words[round][i]);
                    return correct(__uint_as_float((step < 3 ? word << (23 - 8 * step) : word >> 1) & 0x7f800000));
                };
                const u32 to = first + offsets_[round] + step * kLayout.step_bytes;
                if constexpr (kVector == 1) {
                    ptx::store_shared(to, scale(0));
                } else {
                    ptx::store_shared(to, scale(0), scale(1));
                }
            }
        }
    }

    u32 offsets_[kRounds];  // of this lane's words, from a's first
    bool has_one_round_;
};

// The spare warp is also the watchdog, so its waits here have the same deadline.
template <const GemmConfig& config>
DEVICE_INLINE void unpack_step_scales(const GemmParams& params, const Watchdog& watchdog) {
    const StepScaleUnpacker<config> unpacker(params.step_scales);
    TileQueue queue(params);
    StageRing<config> ring(params);
    for (int blocks = uniform(queue.peek().blocks); blocks >= 0; blocks = uniform(queue.peek().blocks)) {
        queue.pop();
#pragma unroll 1
        for (blocks += config.c_stages(); blocks > 0; --blocks) {
            if (!uniform(ring.copied().test(ring.parity()))) [[unlikely]] {
                watchdog.wait(ring.copied(), ring.parity());
            }
            unpacker.unpack(ring.header());
            __syncwarp();
            ring.full().arrive_once();
            ring.advance();
        }
    }
}

}  // namespace gemmsmith::sm90
