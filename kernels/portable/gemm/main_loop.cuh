// Multiplies a warp's part of a tile. A step is 32 bytes of K, and a block of K has four.
#pragma once

#include "kernels/common/ue8m0.h"
#include "kernels/portable/gemm/pipeline.cuh"
#include "kernels/ptx/mma.cuh"

namespace gemmsmith::portable {

constexpr int kBlockSteps = 4;

// Where a warp works, and how it reads a stage. A piece is 8 rows of a, or 16 of b.
template <PortableConfig config>
struct WarpPart {
    static constexpr PortableTiling kTiling = config.tiling;
    static constexpr int kAPieces = kTiling.warp_m() / 8;
    static constexpr int kBPieces = kTiling.warp_n() / 16;

    using Sums = float[kBPieces][kAPieces][4];

    u32 lane = threadIdx.x % 32;
    u32 column = threadIdx.x / 32 % kTiling.warps_n * kTiling.warp_n();
    u32 row = threadIdx.x / (32 * kTiling.warps_n) % kTiling.warps_m * kTiling.warp_m();
    u32 slice = kTiling.slices == 1 ? 0 : threadIdx.x / (32 * kTiling.warps_n * kTiling.warps_m);

    // A word of FP4 holds eight neighbours along K, so next to FP4 a lane takes the same eight of a.
    DEVICE_INLINE void load_a(u32 (&pieces)[kAPieces][2], u32 stage, int step) const {
        const u32 rows = stage + (slice * kTiling.m + row) * PortableConfig::kRowBytes;
#pragma unroll
        for (int piece = 0; piece < kAPieces; piece += config.has_fp4() ? 1 : 2) {
            const u32 from = rows + 8 * piece * PortableConfig::kRowBytes;
            if constexpr (config.has_fp4()) {
                const u32 chunk = chunk_offset<Reading::kWordPairs>(lane / 4, 2 * step + lane / 2 % 2);
                ptx::load_shared<2>(reinterpret_cast<float*>(pieces[piece]), from + chunk + lane % 2 * 8);
            } else {
                const u32 chunk = chunk_offset<Reading::kMatrices>(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
                ptx::load_matrices(reinterpret_cast<u32(&)[4]>(pieces[piece]), from + chunk);
            }
        }
    }

    DEVICE_INLINE void load_b(u32 (&words)[4], u32 stage, int piece, int step) const {
        const u32 from = stage + config.b_offset() + (slice * kTiling.n + column + 16 * piece) * config.b_row_bytes();
        if constexpr (config.has_fp4()) {
            u32 codes[2];
            ptx::load_matrices(codes, from + chunk_offset<Reading::kFp4Matrices>(lane % 16, step));
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                words[half] = ptx::widen_fp4<0>(codes[half]);
                words[half + 2] = ptx::widen_fp4<1>(codes[half]);
            }
        } else {
            ptx::load_matrices(words, from + chunk_offset<Reading::kMatrices>(lane % 16, 2 * step + lane / 16));
        }
    }

    DEVICE_INLINE void load_a_scales(float (&scales)[kAPieces][2], u32 stage, int span) const {
        const u32 first = (slice * config.spans() + span) * kTiling.m + row + lane % 4 * 2;
#pragma unroll
        for (int piece = 0; piece < kAPieces; ++piece) {
            ptx::load_shared<2>(scales[piece], stage + config.a_scales_offset() + 4 * (first + 8 * piece));
        }
    }

    DEVICE_INLINE void load_b_scales(float (&scales)[2], u32 stage, int piece, int span, bool packed) const {
        const u32 first = (slice * config.spans() + span) * kTiling.n + column + 16 * piece + lane / 4;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            ptx::load_shared<1>(&scales[half], stage + config.b_scales_offset() + 4 * (first + 8 * half));
            if (config.has_fp4() && packed) {
                scales[half] = __uint_as_float(unpacked_scale(__float_as_uint(scales[half]), span));
            }
        }
    }
};

// Each step's fragments are loaded during the step before, across the barrier too.
template <PortableConfig config>
DEVICE_INLINE void multiply_plain(typename WarpPart<config>::Sums& sums, Pipeline<config>& pipeline) {
    using Part = WarpPart<config>;
    const Part part;
    u32 a[2][Part::kAPieces][2];
    u32 b[2][Part::kBPieces][4];
    const auto load = [&](u32 stage, int step) {
        part.load_a(a[step % 2], stage, step);
#pragma unroll
        for (int piece = 0; piece < Part::kBPieces; ++piece) {
            part.load_b(b[step % 2][piece], stage, piece, step);
        }
    };

    u32 stage = pipeline.acquire();
    load(stage, 0);
#pragma unroll 1
    for (int left = pipeline.steps(); left > 0; --left) {
        unrolled<kBlockSteps>([&](auto step) {
            auto& a_now = a[step % 2];
            auto& b_now = b[step % 2];
            if constexpr (config.a == DType::kFP32) {
                const auto round = [](auto& pieces) {
#pragma unroll
                    for (auto& piece : pieces) {
#pragma unroll
                        for (u32& word : piece) {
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
            for (int i = 0; i < Part::kBPieces; ++i) {
#pragma unroll
                for (int j = 0; j < Part::kAPieces; ++j) {
                    ptx::multiply<config.a>(sums[i][j], b_now[i], a_now[j]);
                }
            }
            if constexpr (step == 0) {
                pipeline.refill_a();
            } else if constexpr (step == 1) {
                pipeline.refill_b();
            }
        });
    }
}

// Each span of K that shares its scales gets a fresh partial sum, which is scaled and added in FP32.
template <PortableConfig config>
DEVICE_INLINE void multiply_scaled(typename WarpPart<config>::Sums& sums, Pipeline<config>& pipeline,
                                   bool packed_scales) {
    using Part = WarpPart<config>;
    constexpr int kSpanSteps = kBlockSteps / config.spans();
    constexpr DType kWidenedB = config.has_fp4() ? DType::kE5M2 : config.b;
    const Part part;
#pragma unroll 1
    for (int left = pipeline.steps(); left > 0; --left) {
        const u32 stage = pipeline.acquire();
        pipeline.refill_a();
        pipeline.refill_b();
#pragma unroll(Part::kBPieces > 1 ? 1 : kBlockSteps)
        for (int span = 0; span < config.spans(); ++span) {
            u32 a[kSpanSteps][Part::kAPieces][2];
            float a_scales[Part::kAPieces][2];
#pragma unroll
            for (int step = 0; step < kSpanSteps; ++step) {
                part.load_a(a[step], stage, span + step);
            }
            part.load_a_scales(a_scales, stage, span);
#pragma unroll
            for (int i = 0; i < Part::kBPieces; ++i) {
                float partials[Part::kAPieces][4] = {};
                float b_scales[2];
                part.load_b_scales(b_scales, stage, i, span, packed_scales);
#pragma unroll
                for (int step = 0; step < kSpanSteps; ++step) {
                    u32 b[4];
                    part.load_b(b, stage, i, span + step);
#pragma unroll
                    for (int j = 0; j < Part::kAPieces; ++j) {
                        ptx::multiply<kWidenedB, config.a>(partials[j], b, a[step][j]);
                    }
                }
#pragma unroll
                for (int j = 0; j < Part::kAPieces; ++j) {
#pragma unroll
                    for (int e = 0; e < 4; ++e) {
                        sums[i][j][e] = fmaf(partials[j][e], a_scales[j][e % 2] * b_scales[e / 2], sums[i][j][e]);
                    }
                }
            }
        }
    }
}

}  // namespace gemmsmith::portable
