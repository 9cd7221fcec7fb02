// The mainloops for prepacked weights. A warp expands its own slabs in registers, where wgmma reads them,
// and promotes the partial sums with the scales of a. There are three:
//
//     by block  rows that fold, and a in blocks of 128. Four wgmmas share a partial sum
//     by step   rows that fold, and a in blocks of 32. Each wgmma has its own
//     exact     any other rows. Each wgmma has its own, which gets the scale of b too. It is several times slower
//
// A row that folds leaves its base out until the end, so the first two never touch a scale of b in FP32.
#pragma once

#include "kernels/common/ue8m0.h"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/sm90/packed/fragments.cuh"
#include "kernels/sm90/packed/pipeline.cuh"

namespace gemmsmith::sm90::packed {

// A thread's share of a tile. It is ordered by 8 rows of a, then by subtile, then as wgmma orders four accumulators.
template <const Config& config>
struct Accumulator {
    static constexpr int kCount = config.tiling.epi_tiles() * kEpiTileValues;

    float values[kCount];

    // Where accumulator i of a subtile's wgmma belongs.
    DEVICE_INLINE float& of(int subtile, int i) {
        return values[(i / 4 * config.tiling.subtiles + subtile) * 4 + i % 4];
    }
    // Which of the thread's rows of b a value belongs to. They are 8 apart.
    static constexpr int b_row_of(int index) { return index / 2 % (2 * config.tiling.subtiles); }
};

// For an a that comes through the stages.
template <const Config& config>
struct StagedA {
    [[nodiscard]] DEVICE_INLINE static u64 descriptor(u32 stage, int step) {
        return ptx::descriptor(ptx::tile_handle(stage), step);
    }
    [[nodiscard]] DEVICE_INLINE static u32 scales(u32 stage) {
        constexpr StageLayout kLayout{config};
        return stage + kLayout.a_scales + 16 * (lane_index() % 4);
    }
    DEVICE_INLINE static void advance() {}
};

template <const Config& config, template <int> typename Mma, typename A = StagedA<config>>
class MainLoop {
public:
    DEVICE_INLINE MainLoop(const int& ring_bytes, int warp, A a = {})
        : ring_(ring_bytes),
          a_(a),
          warp_(warp),
          codes_(opaque(kLayout.codes + first_slab(warp) * prepacked::kBlockBytes + 16 * lane_index())),
          record_(opaque(kLayout.records + first_slab(warp) * prepacked::kRecordBytes + lane_index() / 4 * 8)) {}

    // `blocks` is positive. It and `rows` must be uniform.
    DEVICE_INLINE void run(Accumulator<config>& accumulator, int blocks, int rows) {
#pragma unroll
        for (float& value : accumulator.values) {
            value = 0;
        }
        ring_.wait_until_full();
        const u32 bases = read_bases();
        if (!uniform(folds())) [[unlikely]] {
            run_exact(accumulator, blocks, bases);
            return;
        }
        run_at_width<kTiling.width>(accumulator, blocks, rows);
#pragma unroll
        for (int i = 0; i < Accumulator<config>::kCount; ++i) {
            const u32 base = bases >> 8 * accumulator.b_row_of(i) & 0xff;
            accumulator.values[i] *= factor_of_base(base);
        }
    }

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr StageLayout kLayout{config};
    static constexpr int kSubtiles = kTiling.subtiles;
    // A warp's slabs are neighbours, so that it stores wider rows of d, unless they are gate and up.
    static constexpr int kSlabStep = config.epilogue.gate == Gate::kSwiglu && kSubtiles > 1 ? kTiling.slabs() / 2 : 1;
    static constexpr int kToHeader = kLayout.headers - kLayout.records;

    static constexpr int first_slab(int warp) {
        return kSlabStep == 1 ? warp * kSubtiles : warp;
    }

    // A byte for each of the thread's rows of b.
    [[nodiscard]] DEVICE_INLINE u32 read_bases() const {
        u32 bases = 0;
#pragma unroll
        for (int subtile = 0; subtile < kSubtiles; ++subtile) {
            const uint2 header = load_word_pair(record_of(ring_.stage(), subtile) + kToHeader);
            bases |= ((header.x & 0xff) | (header.y & 0xff) << 8) << 16 * subtile;
        }
        return bases;
    }

    // Each lane asks for one slab of the warpgroup, whose warps must take the same loop. A slab's rows have one answer.
    [[nodiscard]] DEVICE_INLINE bool folds() const {
        const int slab = first_slab(warp_ / 4 * 4 + lane_index() % 4) + lane_index() / 4 % kSubtiles * kSlabStep;
        return ptx::load_shared_8(ring_.stage() + kLayout.headers + slab * prepacked::kRecordBytes + 1) == 0;
    }

    [[nodiscard]] DEVICE_INLINE u32 codes_of(u32 stage, int subtile) const {
        return stage + codes_ + subtile * kSlabStep * prepacked::kBlockBytes;
    }
    [[nodiscard]] DEVICE_INLINE u32 record_of(u32 stage, int subtile) const {
        return stage + record_ + subtile * kSlabStep * prepacked::kRecordBytes;
    }

    template <int kCount>
    DEVICE_INLINE static void read_scales(float (&scales)[kCount], u32 from) {
#pragma unroll
        for (int i = 0; i + 4 <= kCount; i += 4) {
            ptx::load_shared<4>(scales + i, from + 16 * i);
        }
        if constexpr (kCount % 4 != 0) {
            ptx::load_shared<2>(scales + kCount - 2, from + 16 * (kCount - 2));
        }
    }

    template <int kCount>
    DEVICE_INLINE static void promote(Accumulator<config>& accumulator, int subtile, float (&partial)[kCount],
                                      const float (&scales)[kCount / 2]) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            float& sum = accumulator.of(subtile, i);
            sum = fmaf(partial[i], scales[i / 4 * 2 + i % 2], sum);
        }
    }

    template <int kWidth>
    DEVICE_INLINE void run_at_width(Accumulator<config>& accumulator, int blocks, int rows) {
        if constexpr (kWidth > kTiling.width_step()) {
            if (rows <= kWidth - kTiling.width_step()) {
                run_at_width<kWidth - kTiling.width_step()>(accumulator, blocks, rows);
                return;
            }
        }
        if constexpr (config.a_block == kScaleBlock) {
            run_by_block<kWidth>(accumulator, blocks);
        } else {
            run_by_step<kWidth>(accumulator, blocks);
        }
    }

    template <int kWidth>
    DEVICE_INLINE void run_by_block(Accumulator<config>& accumulator, int blocks) {
        SlabBlock weights;
        weights.read(codes_of(ring_.stage(), 0), record_of(ring_.stage(), 0));
#pragma unroll 1
        do {
            const u32 stage = ring_.stage();
            const u32 scales_from = a_.scales(stage);
            float scales[kWidth / 4];
            --blocks;
            unrolled<kSubtiles>([&](auto subtile) {
                constexpr bool kIsLast = subtile == kSubtiles - 1;
                float partial[kWidth / 2];
                u32 fragments[kSteps][4];
                unrolled<kSteps>([&](auto step) {
                    weights.expand_step<step>(fragments[step]);
                    ptx::pin(fragments[step]);
                });
                ptx::wgmma_fence();
                unrolled<kSteps>([&](auto step) {
                    Mma<kWidth>::template run<(step > 0)>(partial, fragments[step], a_.descriptor(stage, step));
                });
                ptx::wgmma_commit();
                if constexpr (subtile == 0) {
                    read_scales(scales, scales_from);
                }
                if constexpr (kIsLast) {
                    ring_.advance();
                    a_.advance();
                    if (blocks > 0) {
                        ring_.wait_until_full();
                        weights.read(codes_of(ring_.stage(), 0), record_of(ring_.stage(), 0));
                    }
                } else {
                    weights.read(codes_of(stage, subtile + 1), record_of(stage, subtile + 1));
                }
                ptx::wgmma_wait<0>();
                ptx::pin(partial);
                if constexpr (kIsLast) {
                    ring_.release(stage);
                }
                promote(accumulator, subtile, partial, scales);
            });
        } while (blocks > 0);
    }

    // A block's wgmmas go step by step through the subtiles, and each is promoted while kLag later ones run.
    template <int kWidth>
    DEVICE_INLINE void run_by_step(Accumulator<config>& accumulator, int blocks) {
        constexpr int kMmas = kSteps * kSubtiles;
        constexpr int kLag = kWidth <= 16 ? 3 : 1;
        // If ptxas knew that no wgmma adds, it would give each new registers, put the promotions off, and spill.
        const bool adds = warp_ < 0;
        float partials[kLag + 1][kWidth / 2] = {};
#pragma unroll 1
        while (true) {
            const u32 stage = ring_.stage();
            SlabBlock weights[kSubtiles];
#pragma unroll
            for (int subtile = 0; subtile < kSubtiles; ++subtile) {
                weights[subtile].read(codes_of(stage, subtile), record_of(stage, subtile));
            }
            float scales[kWidth / 4];
            unrolled<kMmas + kLag>([&](auto mma) {
                constexpr int kDone = mma - kLag;
                if constexpr (mma < kMmas) {
                    u32 fragment[4];
                    weights[mma % kSubtiles].template expand_step<mma / kSubtiles>(fragment);
                    ptx::pin(fragment);
                    ptx::wgmma_fence();
                    Mma<kWidth>::run(partials[mma % (kLag + 1)], fragment, a_.descriptor(stage, mma / kSubtiles), adds);
                    ptx::wgmma_commit();
                }
                if constexpr (kDone >= 0) {
                    ptx::wgmma_wait<smaller(kLag, kMmas - 1 - kDone)>();
                    ptx::pin(partials[kDone % (kLag + 1)]);
                    promote(accumulator, kDone % kSubtiles, partials[kDone % (kLag + 1)], scales);
                }
                if constexpr (kDone + 1 >= 0 && kDone + 1 < kMmas && (kDone + 1) % kSubtiles == 0) {
                    read_scales(scales, a_.scales(stage) + (kDone + 1) / kSubtiles * kLayout.a_scale_pitch);
                }
            });
            if (!next_stage(--blocks)) {
                return;
            }
        }
    }

    DEVICE_INLINE void run_exact(Accumulator<config>& accumulator, int blocks, u32 bases) {
        do {
#pragma unroll 1
            for (int step = 0; step < kSteps; ++step) {
                unrolled<kSubtiles>([&](auto subtile) { add_exact_step(accumulator, subtile, step, bases); });
            }
        } while (next_stage(--blocks));
    }

    // Rows of a past the tile's hold anything, and so do their results.
    DEVICE_INLINE void add_exact_step(Accumulator<config>& accumulator, int subtile, int step, u32 bases) const {
        const u32 stage = ring_.stage();
        const uint2 codes =
            load_word_pair(codes_of(stage, subtile) + step / 2 * (prepacked::kBlockBytes / 2) + step % 2 * 8);
        u32 fragment[4];
        float partial[kTiling.width / 2];
        expand(codes.x, kUnitShift, fragment[0], fragment[2]);
        expand(codes.y, kUnitShift, fragment[1], fragment[3]);
        ptx::pin(fragment);
        ptx::wgmma_fence();
        Mma<kTiling.width>::template run<false>(partial, fragment, a_.descriptor(stage, step));
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        ptx::pin(partial);

        float b_scales[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 difference = ptx::load_shared_8(record_of(stage, subtile) + 4 * half + step);
            b_scales[half] = __uint_as_float(unpacked_scale(difference + (bases >> 8 * (2 * subtile + half)), 0));
        }
        const u32 from = a_.scales(stage) + step % config.a_scales_in_block() * kLayout.a_scale_pitch;
#pragma unroll
        for (int i = 0; i < kTiling.width / 2; i += 4) {
            float a_scales[2];
            ptx::load_shared<2>(a_scales, from + scale_offset(2 * i));
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                float& sum = accumulator.of(subtile, i + j);
                sum = fmaf(partial[i + j], a_scales[j % 2] * b_scales[j / 2], sum);
            }
        }
    }

    // Releases the stage, and waits for the next if the tile has one.
    DEVICE_INLINE bool next_stage(int blocks_left) {
        __syncwarp();
        ring_.release(ring_.stage());
        ring_.advance();
        a_.advance();
        if (blocks_left == 0) {
            return false;
        }
        ring_.wait_until_full();
        return true;
    }

    StageRing<config> ring_;
    A a_;
    int warp_;
    u32 codes_;  // this thread's offsets in a stage, for its first subtile
    u32 record_;
};

}  // namespace gemmsmith::sm90::packed
