// Transposes a tile's accumulators through shared memory, adds up its slices of K in order, and stores whole rows. The
// type of d, alpha, the bias, c and the gaps are run-time values.
#pragma once

#include "kernels/generic/padding.cuh"
#include "kernels/portable/gemm/main_loop.cuh"
#include "kernels/ptx/convert.cuh"

namespace gemmsmith::portable {

template <const PortableConfig& config>
constexpr u32 kStagedPitch = 4 * (config.tiling.n + PortableConfig::kStagedPadding);

template <const PortableConfig& config, bool kMirrored>
DEVICE_INLINE void stage_accumulator(const typename WarpPart<config>::Accumulator& accumulator, u32 buffer) {
    using Part = WarpPart<config>;
    constexpr u32 kDown = kMirrored ? 4 : kStagedPitch<config>;
    constexpr u32 kAcross = kMirrored ? kStagedPitch<config> : 4;
    const Part part;
    const u32 first = buffer + part.slice * config.tiling.m * kStagedPitch<config> +
                      (part.row + part.lane % 4 * 2) * kDown + (part.column + part.lane / 4) * kAcross;
#pragma unroll
    for (int i = 0; i < Part::kBFragments; ++i) {
#pragma unroll
        for (int j = 0; j < Part::kAFragments; ++j) {
#pragma unroll
            for (int e = 0; e < 4; ++e) {
                ptx::store_shared(first + (8 * j + e % 2) * kDown + (16 * i + e / 2 * 8) * kAcross,
                                  accumulator[i][j][e]);
            }
        }
    }
}

// Four adjacent elements in a row of c or d.
template <DType kType>
struct Vector {
    static constexpr int kCount = 4;
    static constexpr int kBatch = 8;

    u32 words[kType == DType::kFP32 ? 4 : 2];

    DEVICE_INLINE void load(const u8* from, DType /*type*/) {
        if constexpr (kType == DType::kFP32) {
            const uint4 loaded = ptx::load_global_128(from);
            memcpy(words, &loaded, sizeof(words));
        } else {
            const uint2 loaded = ptx::load_global_64(from);
            memcpy(words, &loaded, sizeof(words));
        }
    }

    [[nodiscard]] DEVICE_INLINE float value(int i, DType /*type*/) const {
        return ptx::to_float(kType == DType::kFP32 ? words[i] : words[i / 2] >> i % 2 * 16, kType);
    }

    static DEVICE_INLINE void store(u8* to, const float (&values)[4], DType /*type*/) {
        if constexpr (kType == DType::kFP32) {
            ptx::store_global_128(to, {__float_as_uint(values[0]), __float_as_uint(values[1]),
                                       __float_as_uint(values[2]), __float_as_uint(values[3])});
        } else {
            ptx::store_global_64(
                to, {ptx::pack_pair<kType>(values[0], values[1]), ptx::pack_pair<kType>(values[2], values[3])});
        }
    }
};

// Like Vector, for one element of any type at any address.
struct Element {
    static constexpr int kCount = 1;
    static constexpr int kBatch = 4;

    u32 bits;

    DEVICE_INLINE void load(const u8* from, DType type) { bits = ptx::load_bits(from, type); }

    [[nodiscard]] DEVICE_INLINE float value(int /*i*/, DType type) const { return ptx::to_float(bits, type); }

    static DEVICE_INLINE void store(u8* to, const float (&values)[1], DType type) {
        ptx::store_element_if<DType::kBF16>(type == DType::kBF16, to, values[0]);
        ptx::store_element_if<DType::kFP16>(type == DType::kFP16, to, values[0]);
        ptx::store_element_if<DType::kFP32>(type == DType::kFP32, to, values[0]);
    }
};

// A thread keeps its columns and walks down the tile, a few rows at a time so that their loads overlap.
template <const PortableConfig& config, typename Unit>
DEVICE_INLINE void store_rows(const PortableGemmParams& params, const Tile& tile, u32 buffer) {
    constexpr PortableTiling kTiling = config.tiling;
    constexpr int kCount = Unit::kCount;
    constexpr int kAcross = kTiling.n / kCount;
    constexpr int kDown = kTiling.threads() / kAcross;
    // Fewer rows at a time where the accumulators stay live for a mirror image.
    constexpr int kBatch = smaller(config.can_mirror() ? 4 : Unit::kBatch, ceil_div(kTiling.m, kDown));
    const OutputParams& output = params.output;
    const DType type = params.d_type;
    const int top = static_cast<int>(threadIdx.x / kAcross);
    const int place = static_cast<int>(threadIdx.x % kAcross) * kCount;
    const int column = tile.column + place;
    if (column >= params.schedule.n) {
        return;
    }
    float bias[kCount] = {};
    if (output.bias != nullptr) {
        u32 bits[kCount];
        unrolled<kCount>([&](auto e) {
            bits[e] = ptx::load_bits(output.bias + (column + e) * output.bias_stride, output.bias_type);
        });
        unrolled<kCount>([&](auto e) { bias[e] = ptx::to_float(bits[e], output.bias_type); });
    }
    const i64 bytes = type == DType::kFP32 ? 4 : 2;
    const u8* c = output.c_row(tile.group, tile.row + top) + column * bytes;
    u8* d = output.d_row(tile.group, tile.row + top) + output.gaps.place(column) * bytes;
    u32 staged = buffer + top * kStagedPitch<config> + 4 * place;

#pragma unroll 1
    for (int rows = tile.rows - top; rows > 0; rows -= kBatch * kDown) {
        float values[kBatch][kCount];
#pragma unroll
        for (auto& row : values) {
            ptx::load_shared<kCount>(row, staged);
#pragma unroll
            for (int slice = 1; slice < kTiling.slices; ++slice) {
                float more[kCount];
                ptx::load_shared<kCount>(more, staged + slice * kTiling.m * kStagedPitch<config>);
                unrolled<kCount>([&](auto e) { row[e] += more[e]; });
            }
            unrolled<kCount>(
                [&](auto e) { row[e] = epilogue_value(row[e], output.alpha, bias[e], config.epilogue.activation); });
            staged += kDown * kStagedPitch<config>;
        }
        if (output.c != nullptr) {
            Unit addends[kBatch] = {};
#pragma unroll
            for (int i = 0; i < kBatch; ++i, c += kDown * output.c_stride) {
                if (i * kDown < rows) {
                    addends[i].load(c, type);
                }
            }
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
                unrolled<kCount>([&](auto e) {
                    values[i][e] = with_residual(values[i][e], addends[i].value(e, type), output.beta);
                });
            }
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i, d += kDown * output.d_stride) {
            if (i * kDown < rows) {
                Unit::store(d, values[i], type);
            }
        }
    }
}

// A symmetric GEMM's tile below the diagonal is stored a second time, as its mirror image.
template <const PortableConfig& config>
DEVICE_INLINE void store_tile(const PortableGemmParams& params,
                              const typename WarpPart<config>::Accumulator& accumulator, Tile tile, u32 buffer) {
    bool mirrors = config.can_mirror() && params.schedule.grouping == Grouping::kSymmetric && tile.row != tile.column;
    stage_accumulator<config, false>(accumulator, buffer);
#pragma unroll 1
    while (true) {
        __syncthreads();
        if (!params.stores_vectors) {
            store_rows<config, Element>(params, tile, buffer);
        } else if (params.d_type == DType::kBF16) {
            store_rows<config, Vector<DType::kBF16>>(params, tile, buffer);
        } else if (params.d_type == DType::kFP16) {
            store_rows<config, Vector<DType::kFP16>>(params, tile, buffer);
        } else {
            store_rows<config, Vector<DType::kFP32>>(params, tile, buffer);
        }
        if (!mirrors) {
            return;
        }
        mirrors = false;
        tile = {.row = tile.column, .column = tile.row, .group = tile.group, .rows = config.tiling.n};
        __syncthreads();
        stage_accumulator<config, true>(accumulator, buffer);
    }
}

DEVICE_INLINE void clear_padding(const PortableGemmParams& params) {
    const int step = params.stores_vectors ? 8 : 2;
    const int warp = static_cast<int>(threadIdx.x / 32);
    visit_padding_rows(params.schedule, params.group_layout, warp, static_cast<int>(blockDim.x / 32), [&](int row) {
        u8* start = params.output.d_row(0, row);
        const u8* end = start + i64{params.schedule.n} * bytes_of(params.d_type);
#pragma unroll 1
        for (u8* to = start + step * lane_index(); to < end; to += 32 * step) {
            params.stores_vectors ? ptx::store_global_64(to, {0, 0}) : ptx::store_global_16(to, 0);
        }
    });
}

}  // namespace gemmsmith::portable
