// FP4 weights for the wide family. A dequant warpgroup stands between the loaders and the consumers. Each of its
// threads reads a row of b's tile into registers, folds the row's power-of-two scales into E4M3 values, and writes
// those over the tile. The consumers then run the FP8 mainloop, with one scale for the whole tile.
//
// E4M3 holds FP4 exactly over a range of twelve exponents. A block of K whose scales span more takes several *passes*.
// Each hands the consumers the same stage again, with the weights of another range and zeros for the rest.
#pragma once

#include "kernels/ptx/fp4.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config>
class Fp4Dequantizer {
public:
    DEVICE_INLINE explicit Fp4Dequantizer(const GemmParams& params)
        : params_(params), ring_(params), row_(static_cast<int>(threadIdx.x % kThreads)) {}

    DEVICE_INLINE void run() {
        TileQueue queue(params_);
        while (true) {
            const Tile& tile = queue.peek();
            int blocks = uniform(tile.blocks);
            if (blocks < 0) {
                return;
            }
            const bool inside = row_ < smaller(kRows, params_.schedule.n - tile.column);
            queue.pop();
#pragma unroll 1
            for (; blocks > 0; --blocks) {
                dequantize_block(inside);
                ring_.advance();
            }
        }
    }

private:
    static constexpr int kThreads = 128;
    static constexpr int kRows = config.tiling.n();
    static constexpr int kSteps = ptx::kMmasPerBlock;
    static constexpr int kMostShift = ptx::Fp4Table::kMostShift;
    static constexpr int kNan = 0xff;
    static constexpr u32 kEachByte = 0x01010101;
    static constexpr StageLayout kLayout{config};
    static_assert(kRows <= kThreads && config.b.has_packed_scales() && kMostShift == 11);

    struct Row {
        uint4 codes[kSteps];
        u32 exponents;

        [[nodiscard]] DEVICE_INLINE int exponent(int step) const {
            return ptx::permute_bytes(exponents, 0, 0x4440 + step);
        }
    };

    // Whether the condition holds in any thread of the warpgroup. It is also a barrier, after which all rows are read.
    DEVICE_INLINE static bool any_thread(bool condition) {
        return uniform(ptx::any_at_barrier<kThreads>(1, condition));
    }

    DEVICE_INLINE void dequantize_block(bool inside) {
        ring_.full().wait(ring_.parity());
        const int source = kRows == kThreads ? row_ : smaller(row_, kRows - 1);
        Row row;
        row.exponents = ptx::load_shared_32(ring_.header() + kLayout.fp4_scales + 4 * source);
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            row.codes[step] = ptx::load_shared_128(16 * ring_.tiles() + kLayout.b + fp4_chunk_offset(source, step));
        }

        // The previous block's exponent range nearly always fits. For a scale outside it, the byte here is 12 or more.
        const u32 shifts = row.exponents - lowest_ * kEachByte;
        if (any_thread(inside && ((shifts | (shifts + 4 * kEachByte)) & 0xf0 * kEachByte) != 0)) [[unlikely]] {
            dequantize_in_passes(row, inside);
            return;
        }
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            write(row.codes[step], ~0U, step, ptx::Fp4Table(ptx::permute_bytes(shifts, 0, 0x4440 + step)));
        }
        publish(ring_.ready(), false);
    }

    DEVICE_INLINE void dequantize_in_passes(const Row& row, bool inside) {
        Control& control = control_of(params_);
        u32 pending = 0;  // a bit for each step. Zeros are right in any range, and NaN is written in every pass
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            const uint4& codes = row.codes[step];
            const bool has_values = ((codes.x | codes.y | codes.z | codes.w) & 0x77777777) != 0;
            pending |= (inside && has_values && row.exponent(step) != kNan ? 1 : 0) << step;
        }
        ptx::Barrier written = ring_.ready();
#pragma unroll 1
        while (true) {
            choose_exponent_range(row, pending);
#pragma unroll
            for (int step = 0; step < kSteps; ++step) {
                const u32 shift = row.exponent(step) - lowest_;
                const bool taken = (pending >> step & 1) != 0 && shift <= kMostShift;
                pending -= taken ? 1 << step : 0;
                write(row.codes[step], taken ? ~0U : 0, step,
                      ptx::Fp4Table(shift, row.exponent(step) == kNan ? 0x7f : 0));
            }
            const bool repeats = any_thread(pending != 0);
            publish(written, repeats);
            if (!repeats) {
                return;
            }
            barrier_at(control.pass_read).wait(pass_parity_);
            pass_parity_ ^= 1;
            written = barrier_at(control.pass_written);
        }
    }

    // The new range includes the tile's highest pending exponent. If all pending ones fit, it is centred on them.
    DEVICE_INLINE void choose_exponent_range(const Row& row, u32 pending) {
        int high = -1;
        int low = kNan;
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            if ((pending >> step & 1) != 0) {
                high = larger(high, row.exponent(step));
                low = smaller(low, row.exponent(step));
            }
        }
        auto& ranges = control_of(params_).exponent_ranges;
        ranges[row_ / 32][0] = __reduce_max_sync(kAllLanes, high);
        ranges[row_ / 32][1] = __reduce_min_sync(kAllLanes, low);
        any_thread(false);
        high = __reduce_max_sync(kAllLanes, ranges[row_ % 4][0]);
        low = __reduce_min_sync(kAllLanes, ranges[row_ % 4][1]);
        if (high >= 0) {
            const int room = larger(0, kMostShift - (high - low));
            lowest_ = clamp_to(high + room / 2 - kMostShift, kNan - 1 - kMostShift);
        }
    }

    DEVICE_INLINE void write(const uint4& codes, u32 mask, int step, const ptx::Fp4Table& table) const {
        const auto write_chunk = [&](int chunk, u32 first, u32 second) {
            const u32 values[4] = {table.expand(first), table.expand_high(first), table.expand(second),
                                   table.expand_high(second)};
            if (kRows == kThreads || row_ < kRows) {
                const u32 offset = (row_ * kBlockBytes + 16 * (row_ % 8)) ^ 16 * chunk;
                ptx::store_shared_words(16 * ring_.tiles() + kLayout.b + offset, values);
            }
        };
        write_chunk(2 * step, codes.x & mask, codes.y & mask);
        write_chunk(2 * step + 1, codes.z & mask, codes.w & mask);
    }

    DEVICE_INLINE void publish(ptx::Barrier written, bool repeats) const {
        if (row_ == 0) {
            const float scale = __uint_as_float((lowest_ + ptx::Fp4Table::kUnitShift) << 23);
            ptx::store_shared(ring_.header() + kLayout.b_scales, scale, repeats ? 1.0F : 0.0F);
        }
        ptx::fence_proxy_async();
        __syncwarp();
        written.arrive_once();
    }

    const GemmParams& params_;
    StageRing<config> ring_;
    int row_;
    int lowest_ = 0;  // exponent of the current range
    u32 pass_parity_ = 0;
};

// The consumers' side, in place of StageReader. A stage must be released before the next is acquired.
template <const GemmConfig& config>
class DequantizedStageReader : StageReader<config> {
public:
    using typename StageReader<config>::Stage;

    DEVICE_INLINE explicit DequantizedStageReader(const GemmParams& params)
        : StageReader<config>(params), control_(control_of(params)) {
        static_assert(config.tiling.partials == 1 && config.tiling.unroll == 1 && !config.tiling.rotated);
    }

    DEVICE_INLINE Stage acquire() {
        if (repeats_) [[unlikely]] {
            barrier_at(control_.pass_written).wait(pass_parity_);
            pass_parity_ ^= 1;
        } else {
            stage_ = StageReader<config>::acquire();
        }
        return stage_;
    }

    // Must be called before each release.
    DEVICE_INLINE void look_ahead() {
        repeats_ = uniform(ptx::load_shared_32(stage_.header + StageLayout(config).b_scales + 4) != 0);
        StageReader<config>::look_ahead();
    }

    DEVICE_INLINE void release(const Stage& stage) const {
        StageReader<config>::release(stage, !repeats_);
        barrier_at(control_.pass_read).arrive_if(repeats_ && lane_index() == 0);
    }

    [[nodiscard]] DEVICE_INLINE int progress() const { return repeats_ ? 0 : 1; }

private:
    const Control& control_;
    Stage stage_{};
    bool repeats_ = false;
    u32 pass_parity_ = 0;
};

}  // namespace gemmsmith::sm90
