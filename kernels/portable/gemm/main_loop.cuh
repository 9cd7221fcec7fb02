// The mainloops, which multiply a warp's part of a tile. A step is 32 bytes of K, and a block of K has four.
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
            b_scales_ = opaque(4 * (slice * config.spans() * Part::kTiling.n + column + lane / 4));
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

    DEVICE_INLINE void load_b_scales(float (&scales)[2], u32 stage, int fragment, int span, bool packed) const {
        const u32 from = stage + b_scales_ + config.b_scales_offset() + 4 * span * Part::kTiling.n;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            ptx::load_shared<1>(&scales[half], from + 64 * fragment + 32 * half);
            if (config.has_fp4() && packed) {
                scales[half] = __uint_as_float(unpacked_scale(__float_as_uint(scales[half]), span));
            }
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

// Each step's fragments are loaded during the step before, across the barrier too.
template <const PortableConfig& config>
DEVICE_INLINE void multiply_plain(typename WarpPart<config>::Accumulator& accumulator, Pipeline<config>& pipeline) {
    using Part = WarpPart<config>;
    const StageReader<config> reader;
    u32 a[2][Part::kAFragments][2];
    u32 b[2][Part::kBFragments][4];
    const auto load = [&](u32 stage, int step) {
        reader.load_a(a[step % 2], stage, step);
#pragma unroll
        for (int fragment = 0; fragment < Part::kBFragments; ++fragment) {
            reader.load_b(b[step % 2][fragment], stage, fragment, step);
        }
    };

    // The tensor cores round towards zero as they add, which would show over the millions of terms of summed groups. So
    // each run of steps gets a fresh partial sum, which is promoted in FP32.
    constexpr int kRunSteps = 32;
    typename Part::Accumulator run = {};
    auto& target = config.sums_terms ? run : accumulator;

    u32 stage = pipeline.acquire();
    load(stage, 0);
#pragma unroll 1
    for (int left = pipeline.steps(); left > 0; --left) {
        unrolled<kBlockSteps>([&](auto step) {
            auto& a_now = a[step % 2];
            auto& b_now = b[step % 2];
            if constexpr (config.a.element == DType::kFP32) {
                const auto round = [](auto& fragments) {
#pragma unroll
                    for (auto& fragment : fragments) {
#pragma unroll
                        for (u32& word : fragment) {
                            word = ptx::round_to_tf32(word);
                        }
                    }
                };
                round(a_now);
                round(b_now);
            }
            if constexpr (step == kBlockSteps - 1) {
                stage = pipeline.acquire();
            }
            load(stage, (step + 1) % kBlockSteps);
#pragma unroll
            for (int i = 0; i < Part::kBFragments; ++i) {
#pragma unroll
                for (int j = 0; j < Part::kAFragments; ++j) {
                    ptx::multiply<config.a.element>(target[i][j], b_now[i], a_now[j]);
                }
            }
            if constexpr (step == 0) {
                pipeline.refill_a();
            } else if constexpr (step == 1) {
                pipeline.refill_b();
            }
        });
        if (config.sums_terms && left % kRunSteps == 1) {
            promote<config>(accumulator, run);
        }
    }
}

// Each span of K that shares its scales gets a fresh partial sum, which is promoted: scaled and added in FP32.
template <const PortableConfig& config>
DEVICE_INLINE void multiply_scaled(typename WarpPart<config>::Accumulator& accumulator, Pipeline<config>& pipeline,
                                   bool packed_scales) {
    using Part = WarpPart<config>;
    constexpr int kSpanSteps = kBlockSteps / config.spans();
    constexpr DType kWidenedB = config.has_fp4() ? DType::kE5M2 : DType{config.b.element};  // NVRTC 12.4 needs the copy
    const StageReader<config> reader;
#pragma unroll 1
    for (int left = pipeline.steps(); left > 0; --left) {
        const u32 stage = pipeline.acquire();
        pipeline.refill_a();
        pipeline.refill_b();
#pragma unroll(Part::kBFragments > 1 ? 1 : kBlockSteps)
        for (int span = 0; span < config.spans(); ++span) {
            u32 a[kSpanSteps][Part::kAFragments][2];
            float a_scales[Part::kAFragments][2];
#pragma unroll
            for (int step = 0; step < kSpanSteps; ++step) {
                reader.load_a(a[step], stage, span + step);
            }
            reader.load_a_scales(a_scales, stage, span);
#pragma unroll
            for (int i = 0; i < Part::kBFragments; ++i) {
                float partials[Part::kAFragments][4] = {};
                float b_scales[2];
                reader.load_b_scales(b_scales, stage, i, span, packed_scales);
#pragma unroll
                for (int step = 0; step < kSpanSteps; ++step) {
                    u32 b[4];
                    reader.load_b(b, stage, i, span + step);
#pragma unroll
                    for (int j = 0; j < Part::kAFragments; ++j) {
                        ptx::multiply<kWidenedB, config.a.element>(partials[j], b, a[step][j]);
                    }
                }
#pragma unroll
                for (int j = 0; j < Part::kAFragments; ++j) {
#pragma unroll
                    for (int e = 0; e < 4; ++e) {
                        accumulator[i][j][e] =
                            fmaf(partials[j][e], a_scales[j][e % 2] * b_scales[e / 2], accumulator[i][j][e]);
                    }
                }
            }
        }
    }
}

}  // namespace gemmsmith::portable
