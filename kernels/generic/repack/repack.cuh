// Copies an operand that a GEMM kernel cannot read in place into aligned K-major rows, transposing it if need be.
// A thread moves 16 bytes at a time, and never reads a byte outside the operand.
#pragma once

#include "kernels/generic/load_strided.cuh"
#include "kernels/generic/repack/params.h"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/memory.cuh"

namespace gemmsmith::generic {

// 16 bytes of a line, from element `first` on. Elements past the operand's edge are zero.
template <const RepackConfig& config>
DEVICE_INLINE uint4 read_vector(const RepackParams& params, int line, int first) {
    constexpr int kBytes = config.element_bytes;
    constexpr int kElements = 16 / kBytes;
    const int left = line < params.lines ? params.length - first : 0;
    const u8* from = params.source + line * params.line_stride + first * params.element_stride;
    const u32 offset = reinterpret_cast<u64>(from) % 16;
    const bool contiguous = params.element_stride == kBytes;
    if (contiguous && offset == 0 && left >= kElements) {
        return ptx::load_global_128(from);
    }

    u32 words[5] = {};
    if (contiguous && first > 0 && left >= kElements + 4) {
        // Away from the line's ends, whole words may reach a little past the vector on both sides.
#pragma unroll
        for (int i = 0; i < 5; ++i) {
            words[i] = ptx::load_global_32(from - offset % 4 + 4 * i);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            words[i] = __funnelshift_r(words[i], words[i + 1], 8 * (offset % 4));
        }
    } else {
        load_strided<kBytes>(words, from, params.element_stride, left);
    }
    return {words[0], words[1], words[2], words[3]};
}

template <const RepackConfig& config>
DEVICE_INLINE void copy_tile(const RepackParams& params, int first_line, int first_element) {
    constexpr int kLinesPerPass = RepackConfig::kThreads / 8;
    constexpr int kPasses = config.tile_lines() / kLinesPerPass;
    const int line = first_line + static_cast<int>(threadIdx.x / 8);
    const int element = first_element + static_cast<int>(threadIdx.x % 8) * 16 / config.element_bytes;
    uint4 vectors[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
        vectors[pass] = read_vector<config>(params, line + pass * kLinesPerPass, element);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
        const int row = line + pass * kLinesPerPass;
        if (row < params.lines && element < params.length) {
            u8* to = params.target + row * params.target_row_stride + i64{element} * config.element_bytes;
            ptx::store_global_128(to, vectors[pass]);
        }
    }
}

// Transposes the square of elements that these words hold, one row in each.
DEVICE_INLINE void transpose_words(u32 (&/*words*/)[1]) {}

DEVICE_INLINE void transpose_words(u32 (&words)[2]) {
    const u32 low = __byte_perm(words[0], words[1], 0x5410);
    words[1] = __byte_perm(words[0], words[1], 0x7632);
    words[0] = low;
}

DEVICE_INLINE void transpose_words(u32 (&words)[4]) {
    u32 low[2] = {__byte_perm(words[0], words[1], 0x5140), __byte_perm(words[2], words[3], 0x5140)};
    u32 high[2] = {__byte_perm(words[0], words[1], 0x7362), __byte_perm(words[2], words[3], 0x7362)};
    transpose_words(low);
    transpose_words(high);
    words[0] = low[0];
    words[1] = low[1];
    words[2] = high[0];
    words[3] = high[1];
}

// A thread reads the same vector of enough lines to fill a word, and so holds one word of each of several target rows.
// Shared memory joins the words into rows. Its chunks are swizzled by the reading thread, which avoids bank conflicts.
template <const RepackConfig& config>
DEVICE_INLINE void transpose_tile(const RepackParams& params, int first_line, int first_element) {
    constexpr int kPerWord = 4 / config.element_bytes;
    constexpr int kPerVector = 4 * kPerWord;
    __shared__ __align__(16) u32 rows[8 * kPerVector][32];
    const int chunk = static_cast<int>(threadIdx.x % 8);
    const int word = static_cast<int>(threadIdx.x / 8);

    u32 squares[4][kPerWord];
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) {
        const uint4 vector =
            read_vector<config>(params, first_line + kPerWord * word + i, first_element + kPerVector * chunk);
        squares[0][i] = vector.x;
        squares[1][i] = vector.y;
        squares[2][i] = vector.z;
        squares[3][i] = vector.w;
    }
    __syncthreads();
#pragma unroll
    for (int square = 0; square < 4; ++square) {
        transpose_words(squares[square]);
#pragma unroll
        for (int i = 0; i < kPerWord; ++i) {
            rows[kPerVector * chunk + kPerWord * square + i][word ^ 4 * chunk] = squares[square][i];
        }
    }
    __syncthreads();
    const int k = first_line + kPerVector * chunk;
#pragma unroll
    for (int pass = 0; pass < kPerWord; ++pass) {
        const int row = 32 * pass + word;
        if (first_element + row < params.length && k < params.lines) {
            u8* to = params.target + (first_element + row) * params.target_row_stride + i64{k} * config.element_bytes;
            ptx::store_global_128(to, ptx::load_shared_128(shared_address(&rows[row][4 * (chunk ^ row / kPerVector)])));
        }
    }
}

// A grid-stride loop over the tiles of all groups.
template <const RepackConfig& config>
DEVICE_INLINE void repack(const RepackParams& all) {
    constexpr int kTileLength = 128 / config.element_bytes;
    ptx::pdl_wait_then_trigger(all.pdl_trigger);
    i64 tile = blockIdx.x;
    for (int group = 0; group < all.groups; ++group) {
        const RepackParams params = all.k_groups == nullptr
                                        ? repack_of_group(all, group)
                                        : repack_of_group(config, all, ptx::load_global(all.k_groups[group].span));
        const int across = ceil_div(params.length, kTileLength);
        const i64 tiles = config.tiles(params.lines, params.length);
        for (; tile < tiles; tile += gridDim.x) {
            const int first_line = static_cast<int>(tile / across) * config.tile_lines();
            const int first_element = static_cast<int>(tile % across) * kTileLength;
            if constexpr (config.transposes) {
                transpose_tile<config>(params, first_line, first_element);
            } else {
                copy_tile<config>(params, first_line, first_element);
            }
        }
        tile -= tiles;
        if (all.k_groups == nullptr) {
            // The groups have one size, so a division skips those in which this CTA has no tile.
            group += static_cast<int>(tile / tiles);
            tile %= tiles;
        }
    }
}

}  // namespace gemmsmith::generic
