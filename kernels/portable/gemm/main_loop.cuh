// The mainloop, which multiplies a warp's part of a tile. A step is 32 bytes of K, and a block of K has four.
#pragma once

#include "kernels/common/ue8m0.h"
#include "kernels/portable/gemm/pipeline.cuh"
#include "kernels/ptx/mma.cuh"

namespace gemmsmith::portable {

constexpr int kBlockSteps = 4;

// A warp's part of a tile. A fragment is 8 rows of a, or 16 of b.
template <const PortableConfig& config>
struct WarpPart {
    static constexpr PortableTiling kTiling = config.tiling;
    static constexpr int kAFragments = kTiling.warp_m() / 8;
    static constexpr int kBFragments = kTiling.warp_n() / 16;

    using Accumulator = float[kBFragments][kAFragments][4];

    u32 lane = threadIdx.x % 32;
    u32 column = threadIdx.x / 32 % kTiling.warps_n * kTiling.warp_n();
    u32 row = threadIdx.x / (32 * kTiling.warps_n) % kTiling.warps_m * kTiling.warp_m();
    u32 slice = kTiling.slices == 1 ? 0 : threadIdx.x / (32 * kTiling.warps_n * kTiling.warps_m);
};

template <const PortableConfig& config>
class StageReader {
public:
    using Part = WarpPart<config>;

    // A word of FP4 holds eight adjacent elements of K, so with an FP4 b a lane takes the same eight of a.
    DEVICE_INLINE StageReader() {
        const auto [lane, column, row, slice] = Part{};
        const u32 a_row = slice * Part::kTiling.m + row;
        const u32 b_row = slice * Part::kTiling.n + column + lane % 16;
        if constexpr (config.has_fp4()) {
            a_ = opaque(chunk_offset<Reading::kWordPairs>(a_row + lane / 4, lane / 2 % 2) + lane % 2 * 8);
            b_ = opaque(chunk_offset<Reading::kFp4Matrices>(b_row, 0));
        } else {
            a_ = opaque(chunk_offset<Reading::kMatrices>(a_row + lane / 16 * 8 + lane % 8, lane / 8 % 2));
            b_ = opaque(chunk_offset<Reading::kMatrices>(b_row, lane / 16));
        }
        if constexpr (config.scaled()) {
            a_scales_ = opaque(4 * (slice * config.spans() * Part::kTiling.m + row + lane % 4 * 2));
            b_scales_ = opaque(
                4 * (slice * config.spans() * config.b_scale_rows() + (column + lane / 4) / config.b.block_rows));
        }
    }

    DEVICE_INLINE void load_a(u32 (&fragments)[Part::kAFragments][2], u32 stage, int step) const {
#pragma unroll
        for (int fragment = 0; fragment < Part::kAFragments; fragment += config.has_fp4() ? 1 : 2) {
            const u32 from = (stage + a_ ^ 32 * step) + 8 * fragment * PortableConfig::kRowBytes;
            if constexpr (config.has_fp4()) {
                ptx::load_shared<2>(reinterpret_cast<float*>(fragments[fragment]), from);
            } else {
                ptx::load_matrices(reinterpret_cast<u32(&)[4]>(fragments[fragment]), from);
            }
        }
    }

    DEVICE_INLINE void load_b(u32 (&words)[4], u32 stage, int fragment, int step) const {
        constexpr int kRowBytes = config.b_row_bytes();
        const u32 from = (stage + b_ ^ kRowBytes / kBlockSteps * step) + config.b_offset() + 16 * fragment * kRowBytes;
        if constexpr (config.has_fp4()) {
            u32 codes[2];
            ptx::load_matrices(codes, from);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                words[half] = ptx::widen_fp4<0>(codes[half]);
                words[half + 2] = ptx::widen_fp4<1>(codes[half]);
            }
        } else {
            ptx::load_matrices(words, from);
        }
    }

    DEVICE_INLINE void load_a_scales(float (&scales)[Part::kAFragments][2], u32 stage, int span) const {
        const u32 from = stage + a_scales_ + config.a_scales_offset() + 4 * span * Part::kTiling.m;
#pragma unroll
        for (int fragment = 0; fragment < Part::kAFragments; ++fragment) {
            ptx::load_shared<2>(scales[fragment], from + 32 * fragment);
        }
    }

    DEVICE_INLINE void load_b_scales(float (&scales)[Part::kBFragments][2], u32 stage, int span, bool packed) const {
        const u32 from = stage + b_scales_ + config.b_scales_offset() + 4 * span * config.b_scale_rows();
        unrolled<2 * Part::kBFragments>([&](auto i) {
            if constexpr (i == 0 || config.b.block_rows == 1) {
                ptx::load_shared<1>(&scales[i / 2][i % 2], from + 32 * i);
            } else {
                scales[i / 2][i % 2] = scales[0][0];
            }
        });
        if (config.has_fp4() && packed) {
            unrolled<2 * Part::kBFragments>([&](auto i) {
                float& scale = scales[i / 2][i % 2];
                scale = __uint_as_float(unpacked_scale(__float_as_uint(scale), span));
            });
        }
    }

private:
    u32 a_;  // where this lane reads in a stage, at the first step
    u32 b_;
    u32 a_scales_ = 0;
    u32 b_scales_ = 0;
};

template <const PortableConfig& config>
DEVICE_INLINE void promote(typename WarpPart<config>::Accumulator& to, typename WarpPart<config>::Accumulator& from) {
    using Part = WarpPart<config>;
    unrolled<Part::kBFragments * Part::kAFragments>([&](auto fragment) {
        float(&values)[4] = from[fragment / Part::kAFragments][fragment % Part::kAFragments];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            to[fragment / Part::kAFragments][fragment % Part::kAFragments][i] += values[i];
            values[i] = 0;
        }
    });
}

// One step's operands, as a warp holds them.
template <const PortableConfig& config>
struct Fragments {
    using Part = WarpPart<config>;

    u32 a[Part::kAFragments][2];
    u32 b[Part::kBFragments][4];

    DEVICE_INLINE void load(const StageReader<config>& reader, u32 stage, int step) {
        reader.load_a(a, stage, step);
#pragma unroll
        for (int fragment = 0; fragment < Part::kBFragments; ++fragment) {
            reader.load_b(b[fragment], stage, fragment, step);
        }
    }

    DEVICE_INLINE void round_to_tf32() {
        const auto round = [](auto& fragments) {
#pragma unroll
            for (auto& fragment : fragments) {
#pragma unroll
                for (u32& word : fragment) {
                    word = ptx::round_to_tf32(word);
                }
            }
        };
        round(a);
        round(b);
    }

    DEVICE_INLINE void multiply(float (&sums)[4], int b_fragment, int a_fragment) const {
        constexpr DType kB = config.has_fp4() ? DType::kE5M2 : DType{config.b.element};  // NVRTC 12.4 needs the copy
        ptx::multiply<kB, config.a.element>(sums, b[b_fragment], a[a_fragment]);
    }
};

// Each step's fragments are loaded during the step before, across the barrier too. `stage` is the first of `stages`,
// and has been acquired.
//
// With scales, each span of K gets a fresh partial sum, which is promoted: scaled and added in FP32. Summed groups are
// promoted too, after a run of stages: the tensor cores round towards zero, which would show over millions of terms.
template <const PortableConfig& config>
DEVICE_INLINE void multiply(typename WarpPart<config>::Accumulator& accumulator, Pipeline<config>& pipeline, u32 stage,
                            int stages, bool packed_scales) {
    using Part = WarpPart<config>;
    constexpr int kSpanSteps = kBlockSteps / larger(config.spans(), 1);
    constexpr int kRunStages = 32;
    // Given all four spans of FP8 at once, ptxas overlaps them until it spills.
    constexpr int kUnrolledSteps = kSpanSteps == 1 && !config.has_fp4() && Part::kBFragments > 1 ? 2 : kBlockSteps;
    // On an H200, FP8 is 4% faster if a stage is refilled as soon as it is free, and with two stages up to 35%. Other
    // types have half the MMAs for each copy, so their copies are spread over the next two steps.
    constexpr bool kSpreadsCopies = !config.scaled();
    const StageReader<config> reader;
    Fragments<config> fragments[2];
    typename Part::Accumulator partials = {};
    auto& sums = config.scaled() || config.sums_terms ? partials : accumulator;

    const auto run_step = [&](int first, auto offset) {
        constexpr bool kEndsSpan = config.scaled() && (offset + 1) % kSpanSteps == 0;
        const int step = first + offset;
        float a_scales[Part::kAFragments][2];
        float b_scales[Part::kBFragments][2];
        if constexpr (kEndsSpan) {
            reader.load_a_scales(a_scales, stage, step / kSpanSteps);
            reader.load_b_scales(b_scales, stage, step / kSpanSteps, packed_scales);
        }
        if constexpr (config.a.element == DType::kFP32) {
            fragments[offset % 2].round_to_tf32();
        }
        if (offset == kUnrolledSteps - 1 && step == kBlockSteps - 1) {
            if constexpr (kSpreadsCopies) {
                pipeline.finish_refill();
            }
            stage = pipeline.acquire();
            if constexpr (!kSpreadsCopies) {
                pipeline.refill_a();
                pipeline.refill_b();
            }
        }
        fragments[(offset + 1) % 2].load(reader, stage, (step + 1) % kBlockSteps);
#pragma unroll
        for (int i = 0; i < Part::kBFragments; ++i) {
#pragma unroll
            for (int j = 0; j < Part::kAFragments; ++j) {
                if constexpr (config.scaled() && offset % kSpanSteps == 0) {
                    unrolled<4>([&](auto e) { sums[i][j][e] = 0; });
                }
                fragments[offset % 2].multiply(sums[i][j], i, j);
                if constexpr (kEndsSpan) {
                    unrolled<4>([&](auto e) {
                        float& sum = accumulator[i][j][e];
                        sum = fmaf(sums[i][j][e], a_scales[j][e % 2] * b_scales[i][e / 2], sum);
                    });
                }
            }
        }
        if constexpr (kSpreadsCopies && offset == 0) {
            pipeline.refill_a();
        } else if constexpr (kSpreadsCopies && offset == 1) {
            pipeline.refill_b();
        }
    };

    fragments[0].load(reader, stage, 0);
    pipeline.fill(kSpreadsCopies ? 0 : 1);
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
#pragma unroll 1
        for (int first = 0; first < kBlockSteps; first += kUnrolledSteps) {
            unrolled<kUnrolledSteps>([&](auto offset) { run_step(first, offset); });
        }
        if constexpr (!kSpreadsCopies) {
            pipeline.finish_refill();
        }
        if (config.sums_terms && left % kRunStages == 1) {
            promote<config>(accumulator, partials);
        }
    }
}

}  // namespace gemmsmith::portable
