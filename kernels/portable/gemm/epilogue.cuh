// Turns a tile's sums over in shared memory, adds up its slices in order, and stores whole rows. The type of d, alpha,
// bias, c and the gaps are run-time values.
#pragma once

#include "kernels/portable/gemm/main_loop.cuh"
#include "kernels/ptx/convert.cuh"

namespace gemmsmith::portable {

template <PortableConfig config>
constexpr u32 kSumsPitch = 4 * (config.tiling.n + PortableConfig::kSumsPadding);

template <PortableConfig config, bool kMirrored>
DEVICE_INLINE void stage_sums(const typename WarpPart<config>::Sums& sums, u32 buffer) {
    using Part = WarpPart<config>;
    constexpr u32 kDown = kMirrored ? 4 : kSumsPitch<config>;
    constexpr u32 kAcross = kMirrored ? kSumsPitch<config> : 4;
    const Part part;
    const u32 first = buffer + part.slice * config.tiling.m * kSumsPitch<config> +
                      (part.row + part.lane % 4 * 2) * kDown + (part.column + part.lane / 4) * kAcross;
#pragma unroll
    for (int i = 0; i < Part::kBPieces; ++i) {
#pragma unroll
        for (int j = 0; j < Part::kAPieces; ++j) {
#pragma unroll
            for (int e = 0; e < 4; ++e) {
                ptx::store_shared(first + (8 * j + e % 2) * kDown + (16 * i + e / 2 * 8) * kAcross, sums[i][j][e]);
            }
        }
    }
}

// One element of c or d, or four neighbours.
template <int kCount>
struct Elements {
    u32 words[kCount];

    DEVICE_INLINE void load(const u8* from, DType type) {
        if constexpr (kCount == 1) {
            words[0] = ptx::load_bits(from, type);
        } else if (type == DType::kFP32) {
            reinterpret_cast<uint4&>(words) = ptx::load_global_128(from);
        } else {
            reinterpret_cast<uint2&>(words) = ptx::load_global_64(from);
        }
    }

    [[nodiscard]] DEVICE_INLINE float value(int i, DType type) const {
        return type == DType::kFP32 ? __uint_as_float(words[i]) : ptx::to_float(words[i / 2] >> i % 2 * 16, type);
    }

    static DEVICE_INLINE void store(u8* to, const float (&values)[kCount], DType type) {
        const auto pair = [&](int i) {
            const float low = values[i];
            const float high = values[(i + 1) % kCount];
            return type == DType::kBF16 ? ptx::pack_pair<DType::kBF16>(low, high)
                                        : ptx::pack_pair<DType::kFP16>(low, high);
        };
        if constexpr (kCount == 1) {
            type == DType::kFP32 ? ptx::store_element<DType::kFP32>(to, values[0])
                                 : ptx::store_global_16(to, static_cast<u16>(pair(0)));
        } else if (type == DType::kFP32) {
            ptx::store_global_128(to, reinterpret_cast<const uint4&>(values));
        } else {
            ptx::store_global_64(to, {pair(0), pair(2)});
        }
    }
};

// A thread keeps its columns and walks down the tile, a few rows at a time so that their loads overlap.
template <PortableConfig config, int kCount>
DEVICE_INLINE void store_rows(const PortableGemmParams& params, const Tile& tile, u32 buffer) {
    constexpr PortableTiling kTiling = config.tiling;
    constexpr int kAcross = kTiling.n / kCount;
    constexpr int kDown = kTiling.threads() / kAcross;
    constexpr int kBatch = smaller(4, ceil_div(kTiling.m, kDown));
    const OutputParams& output = params.output;
    const DType type = params.d_type;
    const int bytes = type == DType::kFP32 ? 4 : 2;
    const int place = static_cast<int>(threadIdx.x % kAcross) * kCount;
    const int column = tile.column + place;
    if (column >= params.schedule.n) {
        return;
    }
    float bias[kCount] = {};
    if (output.bias != nullptr) {
#pragma unroll
        for (int e = 0; e < kCount; ++e) {
            const u32 bits = ptx::load_bits(output.bias + (column + e) * output.bias_stride, output.bias_type);
            bias[e] = ptx::to_float(bits, output.bias_type);
        }
    }
    const u8* c = output.c_row(tile.group, tile.row) + i64{column} * bytes;
    u8* d = output.d_row(tile.group, tile.row) + i64{output.gaps.place(column)} * bytes;

#pragma unroll 1
    for (int first = static_cast<int>(threadIdx.x / kAcross); first < tile.rows; first += kBatch * kDown) {
        const auto row_of = [&](int i) { return smaller(first + i * kDown, tile.rows - 1); };
        float values[kBatch][kCount];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
            const u32 from = buffer + row_of(i) * kSumsPitch<config> + 4 * place;
            ptx::load_shared<kCount>(values[i], from);
#pragma unroll
            for (int slice = 1; slice < kTiling.slices; ++slice) {
                float more[kCount];
                ptx::load_shared<kCount>(more, from + slice * kTiling.m * kSumsPitch<config>);
                unrolled<kCount>([&](auto e) { values[i][e] += more[e]; });
            }
            unrolled<kCount>([&](auto e) { values[i][e] = fmaf(values[i][e], output.alpha, bias[e]); });
        }
        if (output.c != nullptr) {
            Elements<kCount> addends[kBatch] = {};
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
                if (first + i * kDown < tile.rows) {
                    addends[i].load(c + row_of(i) * output.c_stride, type);
                }
            }
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
                unrolled<kCount>(
                    [&](auto e) { values[i][e] = fmaf(addends[i].value(e, type), output.beta, values[i][e]); });
            }
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
            if (first + i * kDown < tile.rows) {
                Elements<kCount>::store(d + row_of(i) * output.d_stride, values[i], type);
            }
        }
    }
}

// A symmetric product's tile below the diagonal is stored a second time, as its mirror image.
template <PortableConfig config>
DEVICE_INLINE void store_tile(const PortableGemmParams& params, const typename WarpPart<config>::Sums& sums, Tile tile,
                              u32 buffer) {
    bool mirrors = config.can_mirror() && params.schedule.grouping == Grouping::kSymmetric && tile.row != tile.column;
    __syncthreads();
    stage_sums<config, false>(sums, buffer);
#pragma unroll 1
    while (true) {
        __syncthreads();
        if (params.stores_vectors) {
            store_rows<config, 4>(params, tile, buffer);
        } else {
            store_rows<config, 1>(params, tile, buffer);
        }
        if (!mirrors) {
            return;
        }
        mirrors = false;
        tile = {.row = tile.column, .column = tile.row, .group = tile.group, .rows = config.tiling.n};
        __syncthreads();
        stage_sums<config, true>(sums, buffer);
    }
}

// Writes the zeros of a contiguous layout's padding, which no tile covers. A warp takes whole rows.
DEVICE_INLINE void clear_padding(const PortableGemmParams& params) {
    const ScheduleShape& shape = params.schedule;
    const u32 warps = gridDim.x * (blockDim.x / 32);
    const int step = params.stores_vectors ? 8 : 2;
#pragma unroll 1
    for (u32 first = threadIdx.x / 32 * gridDim.x + blockIdx.x; first < static_cast<u32>(shape.m);
         first += 32 * warps) {
        const u32 row = first + lane_index() * warps;
        const bool padding =
            row < static_cast<u32>(shape.m) && is_padding<WarpLanes>(shape, params.group_layout, static_cast<int>(row));
#pragma unroll 1
        for (u32 lanes = __ballot_sync(kAllLanes, padding); lanes != 0; lanes &= lanes - 1) {
            u8* start = params.output.d_row(0, static_cast<int>(first + WarpLanes::lowest_bit(lanes) * warps));
            const u8* end = start + i64{shape.n} * bytes_of(params.d_type);
#pragma unroll 1
            for (u8* to = start + step * lane_index(); to < end; to += 32 * step) {
                params.stores_vectors ? ptx::store_global_64(to, {0, 0}) : ptx::store_global_16(to, 0);
            }
        }
    }
}

}  // namespace gemmsmith::portable
