// Quantises a tile of an expert's rows, which 256 threads hold in registers, each as a fragment of 8 x 8 in BF16.
//
// Sixteen lanes hold a row, so the plain form needs only shuffles. The transposed one passes through shared memory
// twice: the columns' magnitudes, and then the codes, so that their stores coalesce.
#pragma once

#include "kernels/generic/moe_training/params.h"
#include "kernels/generic/quantize/runs.cuh"

namespace gemmsmith::generic::moe {

using Bf16Run = Run<DType::kBF16>;
using Fragment = Bf16Run[kQuantizeRun];

constexpr int kLanesPerRow = kQuantizeTile / kQuantizeRun;

struct TransposeScratch {
    uint4 magnitudes[kLanesPerRow]
                    [kLanesPerRow];  // first, and in the threads' order: none writes more before a barrier
    float2 factors[Bf16Run::kWords][kLanesPerRow];
    uint2 codes[kQuantizeTile][kLanesPerRow];
};

// A tile, as one thread sees it. With kVectors, every run of the matrices is whole and aligned.
template <bool kVectors>
struct SlotTile {
    int down;
    int across;
    Span rows;
    int columns;  // of the matrix, from the tile's first on

    DEVICE_INLINE static int fragment_down() { return static_cast<int>(threadIdx.x / kLanesPerRow); }
    DEVICE_INLINE static int fragment_across() { return static_cast<int>(threadIdx.x % kLanesPerRow); }

    // Of the thread's fragment, in the matrix.
    [[nodiscard]] DEVICE_INLINE int first_row() const { return rows.first + fragment_down() * kQuantizeRun; }
    [[nodiscard]] DEVICE_INLINE int first_column() const {
        return across * kQuantizeTile + fragment_across() * kQuantizeRun;
    }
    [[nodiscard]] DEVICE_INLINE bool has_row(int row) const {
        return fragment_down() * kQuantizeRun + row < rows.length;
    }
    [[nodiscard]] DEVICE_INLINE int count_in(int row) const {
        return has_row(row) ? columns - fragment_across() * kQuantizeRun : 0;
    }

    // Work that is done once for a row, such as a division, falls to the lane that has the row's number.
    DEVICE_INLINE static int own_row() { return fragment_across() % kQuantizeRun; }
    [[nodiscard]] DEVICE_INLINE bool writes_own_row() const {
        return fragment_across() < kQuantizeRun && has_row(own_row());
    }
    template <typename T>
    DEVICE_INLINE static T from_owner(T value, int row) {
        return __shfl_sync(kAllLanes, value, row, kLanesPerRow);
    }

    // The same tile in another part of a wider matrix.
    [[nodiscard]] DEVICE_INLINE SlotTile shifted(int tiles) const { return {down, across + tiles, rows, columns}; }

    DEVICE_INLINE void load(Bf16Run& run, const MatrixView& source, int source_row, int column, int row) const {
        const i64 stride = kVectors ? bytes_of(DType::kBF16) : source.column_stride;
        run.load<kVectors>(source.data + source_row * source.row_stride + column * stride, stride, count_in(row));
    }

    DEVICE_INLINE void write_plain(const Fragment& fragment, const QuantizeTarget& target) const {
        if (target.codes.data == nullptr) {
            return;
        }
        const float scale = block_scale(own_row_magnitude(fragment), false);
        const float own_factor = 1 / scale;
        if (writes_own_row()) {
            ptx::store_element<DType::kFP32>(target.scales.at(first_row() + own_row(), across), scale);
        }
        u8* to = target.codes.at(first_row(), 0) + first_column();
#pragma unroll
        for (int row = 0; row < kQuantizeRun; ++row) {
            const float factor = from_owner(own_factor, row);
            store_codes<kVectors>(to, encode_run([&](int i) { return fragment[row][i] * factor; }), count_in(row));
            to += target.codes.row_stride;
        }
    }

    DEVICE_INLINE void write_transposed(const Fragment& fragment, const QuantizeTarget& target,
                                        TransposeScratch& scratch) const {
        auto& [magnitudes, factors, codes] = scratch;
        if (target.codes.data == nullptr) {
            return;
        }
        Bf16Run largest = fragment[0].magnitudes();
#pragma unroll
        for (int row = 1; row < kQuantizeRun; ++row) {
            largest.raise_to(fragment[row].magnitudes());
        }
        magnitudes[fragment_down()][fragment_across()] = {largest.words[0], largest.words[1], largest.words[2],
                                                          largest.words[3]};
        __syncthreads();

        if (const int column = static_cast<int>(threadIdx.x); column < kQuantizeTile) {
            u32 pair = 0;
#pragma unroll
            for (const auto& line : magnitudes) {
                pair = larger_pair(pair, reinterpret_cast<const u32*>(line)[column / 2]);
            }
            const float scale = block_scale(Bf16Run::element_of(pair, column % 2), false);
            reinterpret_cast<float*>(&factors[column / 2 % Bf16Run::kWords][column / kQuantizeRun])[column % 2] =
                1 / scale;
            if (column < columns) {
                ptx::store_element<DType::kFP32>(target.scales.at(down, across * kQuantizeTile + column), scale);
            }
        }
        __syncthreads();

        // The XOR swizzle keeps these stores, and the loads after them, free of bank conflicts.
        const int swizzled = fragment_down() ^ fragment_across();
#pragma unroll
        for (int column = 0; column < kQuantizeRun; ++column) {
            const float2 pair = factors[column / 2][fragment_across()];
            const float factor = column % 2 == 0 ? pair.x : pair.y;
            codes[fragment_across() * kQuantizeRun + column][swizzled] =
                encode_run([&](int row) { return fragment[row][column] * factor; });
        }
        __syncthreads();

        const int first = fragment_down() * kQuantizeRun;
        u8* to = target.codes.at(0, across * kQuantizeTile + first) + i64{down} * kQuantizeTile +
                 fragment_across() * kQuantizeRun;
#pragma unroll
        for (int i = 0; i < kQuantizeRun; ++i) {
            store_codes<true>(to, codes[first + i][swizzled], columns - first - i);
            to += target.codes.column_stride;
        }
    }

    DEVICE_INLINE void write(const Fragment& fragment, const SlotForms& forms, TransposeScratch& scratch) const {
        write_plain(fragment, forms.plain);
        write_transposed(fragment, forms.transposed, scratch);
    }

private:
    DEVICE_INLINE static u32 larger_pair(u32 left, u32 right) {
        return ptx::max_or_nan_of_words<DType::kBF16>(left, right);
    }

    // A word holds the magnitudes of two rows, which halves the shuffles.
    DEVICE_INLINE static float own_row_magnitude(const Fragment& fragment) {
        const auto largest_pair = [&](int row) {
            const Bf16Run run = fragment[row].magnitudes();
            return larger_pair(larger_pair(run.words[0], run.words[1]), larger_pair(run.words[2], run.words[3]));
        };
        u32 own = 0;
#pragma unroll
        for (int row = 0; row < kQuantizeRun; row += 2) {
            const u32 first = largest_pair(row);
            const u32 second = largest_pair(row + 1);
            u32 pair = larger_pair(__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632));
#pragma unroll
            for (int distance = 1; distance < kLanesPerRow; distance *= 2) {
                pair = larger_pair(pair, __shfl_xor_sync(kAllLanes, pair, distance));
            }
            own = own_row() / 2 == row / 2 ? pair : own;
        }
        return Bf16Run::element_of(own, own_row() % 2);
    }
};

// A grid-stride loop of CTAs over the tiles that have rows. It ends one strip, kStrip tiles wide, before the next.
template <bool kVectors, u32 kStrip, typename Visit>
DEVICE_INLINE void visit_tiles(const SlotTiling& tiling, const Visit& visit) {
    const auto across = static_cast<u32>(tiling.across());
    const auto strip_tiles = kStrip * tiling.down;
#pragma unroll 1
    for (u32 index = blockIdx.x; index < across * tiling.down; index += gridDim.x) {
        const u32 first = index / strip_tiles * kStrip;
        const u32 width = smaller<u32>(across - first, kStrip);
        const auto tile_down = static_cast<int>(index % strip_tiles / width);
        const auto tile_across = static_cast<int>(first + index % strip_tiles % width);
        const Span& span = tiling.tiles[tile_down];
        const Span rows{ptx::load_global(span.first), ptx::load_global(span.length)};
        if (rows.length > 0) {
            visit(SlotTile<kVectors>{tile_down, tile_across, rows, tiling.columns - tile_across * kQuantizeTile});
        }
    }
}

}  // namespace gemmsmith::generic::moe
