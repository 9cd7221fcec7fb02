// The GEMM of gemm.cuh for many rows of a, with the same producers. Here a takes the 64-row side of wgmma and b comes
// from shared memory, so a weight is expanded once for 256 rows, and a thread needs only two scales of a for each
// wgmma.
//
// Each of the eight consumer warps expands one slab of the next block of K while its own wgmmas run. The E4M3 goes into
// a ring of three buffers, whose `expanded` barriers count the warps. None is needed for reuse: a warp that has passed
// block k's barrier knows that all have begun block k - 1, and so have finished with the buffer that k + 1 gets.
#pragma once

#include "kernels/sm90/packed/gemm.cuh"
#include "kernels/sm90/packed/wide_epilogue.cuh"

namespace gemmsmith::sm90::packed {

template <const Config& config, typename Mma>
class WideConsumer {
public:
    DEVICE_INLINE WideConsumer(const GemmParams& params, int warp)
        : params_(params),
          queue_(params),
          ring_(params.layout.staging),
          epilogue_(params, warp),
          warp_(warp),
          codes_(opaque(kLayout.codes + warp * prepacked::kBlockBytes + 16 * lane_index())),
          record_(opaque(kLayout.records + warp * prepacked::kRecordBytes + lane_index() / 4 * 8)),
          a_scale_(opaque(kLayout.a_scales + scale_offset(first_row_of(warp, 0) + lane_index() / 4))),
          matrix_row_(
              opaque((16 * warp + lane_index() % 16) * kScaleBlock + 16 * (lane_index() / 16 ^ lane_index() % 8))) {}

    DEVICE_INLINE void run() {
        if (uniform(queue_.peek().blocks) >= 0) {
            ring_.wait_until_full();
            open_tile(ring_.stage(), queue_.front());
            expand_slab(ring_.stage(), 0);
            publish(0);
        }
#pragma unroll 1
        while (true) {
            blocks_ = uniform(queue_.front().blocks);
            const int rows = uniform(queue_.front().rows) - first_row_of(warp_ / 4 * 4, 0);
            const u32 exact_slabs = exact_slabs_;
            const u32 columns = column_table();
            const bool defers = kDefersStores && blocks_ > 0 && rows > first_row_of(0, 1) && exact_slabs == 0;
            if (!defers) {
                store<0>();
                store<1>();
                if (blocks_ < 0) {
                    return;
                }
                clear();
            } else if constexpr (kDefersStores) {
                add_block<2, true>();
            }
            if (exact_slabs != 0) {
                add_exact_blocks(exact_slabs);
            } else if (rows > first_row_of(0, 1)) {
                add_blocks<2>();
            } else if (rows > 0) {
                add_blocks<1>();
            } else {
                add_blocks<0>();
            }
            epilogue_.finish(sums_, queue_.pop(), columns);
        }
    }

private:
    static constexpr StageLayout kLayout{config};
    static constexpr bool kDefersStores = WideEpilogue<config>::kKeepsResults && config.a_block == kScaleBlock;
    static constexpr int kPartScaleBytes = 4 * first_row_of(0, 1);

    DEVICE_INLINE void clear() {
#pragma unroll
        for (auto& part : sums_) {
#pragma unroll
            for (float& sum : part) {
                sum = 0;
            }
        }
    }

    // The warp's own codes in the current stage have been expanded, so their place can stage its results.
    template <int kPart>
    DEVICE_INLINE void store() const {
        epilogue_.send(kPart, ring_.stage() + kLayout.codes + warp_ * prepacked::kBlockBytes);
    }

    [[nodiscard]] DEVICE_INLINE u32 buffer_at(int index) const {
        return shared_base() + params_.layout.staging + index * kExpandedBytes;
    }
    [[nodiscard]] DEVICE_INLINE ptx::Barrier expanded(int index) const {
        return barrier_at(control_of(params_).expanded[index]);
    }
    [[nodiscard]] DEVICE_INLINE u32 column_table() const {
        return buffer_at(kExpandedBuffers) + opened_tiles_ % kColumnTables * kColumnTableBytes;
    }

    // Reads the headers in a tile's first stage, and puts the factors and biases of the warp's slab in a table.
    DEVICE_INLINE void open_tile(u32 stage, const Tile& tile) {
        using namespace prepacked;
        const int lane = static_cast<int>(opaque(lane_index()) % 32);  // as in the epilogue, to save registers
        const u32 headers = stage + kLayout.headers;
        exact_slabs_ = __ballot_sync(kAllLanes, ptx::load_shared_8(headers + lane % 8 * kRecordBytes + 1) != 0);
        const int row = lane % kSlabRows;
        const u32 base = ptx::load_shared_8(headers + warp_ * kRecordBytes + record_offset(row));
        float value = (exact_slabs_ >> warp_ & 1) != 0 ? 1 : __uint_as_float((base + kUnitShift) << 23);
        if (lane >= kSlabRows) {
            const OutputParams& output = params_.output;
            const int column = tile.column + kSlabRows * warp_ + row;
            const bool has_bias = output.bias != nullptr && column < params_.schedule.n;
            value = has_bias
                        ? ptx::to_float(ptx::load_bits(output.bias + column * output.bias_stride, output.bias_type),
                                        output.bias_type)
                        : 0;
        }
        ++opened_tiles_;
        ptx::store_shared(column_table() + lane / kSlabRows * 8 + (kSlabRows * warp_ + row) / 2 * 16 + row % 2 * 4,
                          value);
        __syncwarp();
    }

    template <int kFirst = 0, int kCount = 4>
    DEVICE_INLINE void expand_slab(u32 stage, int buffer) const {
        SlabBlock weights;
        weights.shifts = load_word_pair(stage + record_);
        if (kFirst == 0)
            weights.codes[0] = ptx::load_shared_128(stage + codes_);
        if (kFirst + kCount == 4)
            weights.codes[1] = ptx::load_shared_128(stage + codes_ + 512);
        if ((exact_slabs_ >> warp_ & 1) != 0) {
            weights.shifts = {kUnitShift * 0x01010101, kUnitShift * 0x01010101};
        }
        const u32 to = buffer_at(buffer) + matrix_row_;
        unrolled<kFirst + kCount, kFirst>([&](auto step) {
            u32 fragment[4];
            weights.expand_step<step>(fragment);
            ptx::store_matrices(to ^ 32 * step, fragment);
        });
    }

    DEVICE_INLINE void publish(int buffer) const {
        ptx::fence_proxy_async();
        __syncwarp();
        expanded(buffer).arrive_once();
    }

    [[nodiscard]] DEVICE_INLINE int next_buffer() const {
        return buffer_ == kExpandedBuffers - 1 ? 0 : buffer_ + 1;
    }

    // That block may be the next tile's first.
    template <int kCount = 4>
    DEVICE_INLINE void expand_next_block() {
        StageRing<config> ahead = ring_;
        ahead.advance();
        if (blocks_ == 1) [[unlikely]] {
            const Tile& next = queue_.peek_second();
            if (uniform(next.blocks) < 0) {
                return;
            }
            ahead.wait_until_full();
            open_tile(ahead.stage(), next);
        } else {
            ahead.wait_until_full();
        }
        expand_slab<0, kCount>(ahead.stage(), next_buffer());
    }

    DEVICE_INLINE void multiply(float (&partial)[kWideAccumulators], int part, int first_step, int steps) const {
        const u32 left = ptx::handle_of_row(ptx::tile_handle(ring_.stage()), first_row_of(warp_ / 4 * 4, part));
        const u32 right = ptx::tile_handle(buffer_at(buffer_));
        ptx::pin(partial);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < steps; ++i) {
            Mma::run(partial, ptx::descriptor(left, first_step + i), ptx::descriptor(right, first_step + i), i > 0);
        }
        ptx::wgmma_commit();
        __syncwarp();  // keeps ptxas from moving other work between the wgmmas, which would stall them
    }

    DEVICE_INLINE void read_a_scales(float (&scales)[2], int part, int step) const {
        const u32 from = ring_.stage() + a_scale_ + part * kPartScaleBytes + step * kLayout.a_scale_pitch;
        ptx::load_shared<1>(scales, from);
        ptx::load_shared<1>(scales + 1, from + scale_offset(8));
    }

    DEVICE_INLINE void close_block() {
        ring_.release(ring_.stage());
        ring_.advance();
        buffer_ = next_buffer();
        parity_ ^= buffer_ == 0 ? 1 : 0;
        --blocks_;
    }

    template <bool kOverwrites = false>
    DEVICE_INLINE static void promote(float (&sums)[kWideAccumulators], float (&partial)[kWideAccumulators],
                                      const float (&scales)[2]) {
#pragma unroll
        for (int i = 0; i < kWideAccumulators; ++i) {
            sums[i] = fmaf(partial[i], scales[i / 2 % 2], kOverwrites ? 0.0F : sums[i]);
        }
        ptx::pin(sums);  // or the FMAs sink below the next wgmma, which keeps this partial live
    }

    // With kOpensTile the sums are still the previous tile's, and each part is stored while its first wgmmas run.
    template <int kParts, bool kOpensTile>
    DEVICE_INLINE void add_block() {
        expanded(buffer_).wait(parity_);
        unrolled<kParts>([&](auto part) {
            float partial[kWideAccumulators];
            float scales[2];
            read_a_scales(scales, part, 0);
            multiply(partial, part, 0, kSteps);
            constexpr bool kHalves = config.tiling.variant == 2 && kParts == 2;
            if constexpr (part == 0) {
                expand_next_block<kHalves ? 2 : 4>();
            } else if constexpr (kHalves) {
                StageRing<config> ahead = ring_;
                ahead.advance();
                expand_slab<2, 2>(ahead.stage(), next_buffer());
            }
            if constexpr (part == kParts - 1) {
                publish(next_buffer());
            }
            if constexpr (kOpensTile) {
                store<part>();
            }
            ptx::wgmma_wait<0>();
            ptx::pin(partial);
            if constexpr (part == kParts - 1) {
                close_block();
            }
            promote<kOpensTile>(sums_[part], partial, scales);
        });
    }

    // Each wgmma has its own partial sum. Unrolled, the loop would have sums and partials in the same register banks.
    template <int kParts>
    DEVICE_INLINE void add_block_by_steps(const auto& add_step) {
        expanded(buffer_).wait(parity_);
        expand_next_block();
        publish(next_buffer());
#pragma unroll 1
        for (int step = 0; step < kSteps; ++step) {
            unrolled<kParts>([&](auto part) {
                float partial[kWideAccumulators];
                float scales[2];
                read_a_scales(scales, part, step % config.a_scales_in_block());
                multiply(partial, part, step, 1);
                ptx::wgmma_wait<0>();
                ptx::pin(partial);
                add_step(sums_[part], partial, scales, step);
            });
        }
        __syncwarp();
        close_block();
    }

    template <int kParts>
    DEVICE_INLINE void add_blocks() {
#pragma unroll 1
        while (blocks_ > 0) {
            if constexpr (config.a_block == kScaleBlock && kParts > 0) {
                add_block<kParts, false>();
            } else {
                add_block_by_steps<kParts>(
                    [](auto& sums, auto& partial, const auto& scales, int) { promote(sums, partial, scales); });
            }
        }
    }

    // For a tile with rows that do not fold, whose scales are applied in FP32.
    DEVICE_INLINE void add_exact_blocks(u32 exact_slabs) {
#pragma unroll 1
        while (blocks_ > 0) {
            add_block_by_steps<2>([&](auto& sums, const auto& partial, const auto& scales, int step) {
                promote_exactly(sums, partial, scales, step, exact_slabs);
            });
        }
    }

    DEVICE_INLINE void promote_exactly(float (&sums)[kWideAccumulators], const float (&partial)[kWideAccumulators],
                                       const float (&a_scales)[2], int step, u32 exact_slabs) const {
        const u32 records = ring_.stage() + kLayout.records + prepacked::record_offset(lane_index() % 4 * 2) + step;
#pragma unroll
        for (int slab = 0; slab < config.tiling.slabs(); ++slab) {
            float b_scales[4] = {1, 1, 1, 1};
            if ((exact_slabs >> slab & 1) != 0) {
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const int offset = slab * prepacked::kRecordBytes + prepacked::record_offset(i / 2 * 8 + i % 2);
                    b_scales[i] = __uint_as_float(unpacked_scale(ptx::load_shared_8(records + offset), 0));
                }
            }
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                float& sum = sums[8 * slab + i];
                sum = fmaf(partial[8 * slab + i], a_scales[i / 2 % 2] * b_scales[i / 4 * 2 + i % 2], sum);
                asm volatile("" : "+f"(sum));  // one slab at a time, for want of registers
            }
        }
    }

    const GemmParams& params_;
    TileQueue queue_;
    StageRing<config> ring_;
    WideEpilogue<config> epilogue_;
    int warp_;
    u32 codes_;  // this thread's offsets in a stage
    u32 record_;
    u32 a_scale_;
    u32 matrix_row_;  // and in a buffer
    int buffer_ = 0;
    u32 parity_ = 0;  // of its barrier
    int blocks_ = 0;  // that the tile has left
    u32 opened_tiles_ = 0;
    u32 exact_slabs_ = 0;  // of the last opened tile: a bit for each that does not fold
    float sums_[2][kWideAccumulators] = {};
};

template <const Config& config, typename Mma>
DEVICE_INLINE void wide_old(const GemmParams& params) {
    run_warps<config>(params, [&](int warp) { WideConsumer<config, Mma>(params, warp).run(); });
}

}  // namespace gemmsmith::sm90::packed
