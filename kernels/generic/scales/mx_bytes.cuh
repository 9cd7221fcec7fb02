// Expands FP4 that no product kernel reads as it lies, and converts scales that come as plain UE8M0 bytes. In both the
// threads take small pieces of one list in turn, and share nothing.
#pragma once

#include "kernels/generic/scales/mx_params.h"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/convert.cuh"
#include "kernels/ptx/lanes.cuh"
#include "kernels/ptx/memory.cuh"

namespace gemmsmith::generic {

template <typename Visit>
DEVICE_INLINE void visit_pieces(i64 count, const Visit& visit) {
    for (i64 index = i64{blockIdx.x} * kScaleThreads + threadIdx.x; index < count;
         index += i64{gridDim.x} * kScaleThreads) {
        visit(index);
    }
}

// Four bytes from `first` on. Those from `count` on are not read, and become 0.
DEVICE_INLINE u32 gather_word(const unsigned char* from, i64 step, int first, int count) {
    u32 word = 0;
#pragma unroll
    for (int place = 0; place < 4; ++place) {
        word |= first + place < count ? ptx::load_global_8(from + (first + place) * step) << 8 * place : 0;
    }
    return word;
}

// The low (0) or high (1) four values of a word.
template <int kHalf>
DEVICE_INLINE u32 fp4_to_e4m3(u32 word) {
    const u32 magnitudes = ptx::permute_bytes(static_cast<u32>(kFp4AsE4M3), static_cast<u32>(kFp4AsE4M3 >> 32),
                                              (word & 0x77777777) >> 16 * kHalf);
    return magnitudes | (ptx::permute_bytes(word << 4, word, kHalf == 0 ? 0x5140 : 0x7362) & 0x80808080);
}

DEVICE_INLINE void expand_fp4(const Fp4ExpansionParams& params) {
    constexpr int kChunk = Fp4Expansion::kChunk;
    const Fp4Expansion& expansion = params.expansion;
    const ByteLines& source = expansion.source;
    const int across = expansion.chunks_in_line();
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    visit_pieces(expansion.chunks(), [&](i64 index) {
        const i64 line = index / across;
        const int first = static_cast<int>(index % across) * kChunk;
        const unsigned char* from =
            source.at(static_cast<int>(line / source.lines), static_cast<int>(line % source.lines), first);
        const int count = source.length - first;
        uint2 words;
        if (count >= kChunk && reinterpret_cast<u64>(from) % kChunk == 0) {
            words = ptx::load_global_64(from);
        } else {
            words = {gather_word(from, 1, 0, count), gather_word(from, 1, 4, count)};
        }
        ptx::store_global_128(
            expansion.target + 2 * kChunk * index,
            {fp4_to_e4m3<0>(words.x), fp4_to_e4m3<1>(words.x), fp4_to_e4m3<0>(words.y), fp4_to_e4m3<1>(words.y)});
    });
}

// Neighbouring threads take neighbouring rows, so that they write whole sectors of an MN-major target.
DEVICE_INLINE void convert_scale_bytes(const ByteScaleParams& params) {
    constexpr int kWords = ByteScaleCopy::kWordsInRun;
    const ByteScaleCopy& copy = params.copy;
    const ByteLines& source = copy.source;
    const int across = copy.runs_in_line();
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    visit_pieces(copy.runs(), [&](i64 index) {
        const int row = static_cast<int>(index % source.lines);
        const int group = static_cast<int>(index / source.lines / across);
        const int first = static_cast<int>(index / source.lines % across) * kWords * kScalesPerWord;
        const int count = source.length - first;
        const bool cleared = copy.clears_gaps && !copy.row_ends.holds<WarpLanes>(row, source.lines);
        const unsigned char* from = source.at(group, row, first);
        u32 words[kWords];
#pragma unroll
        for (int word = 0; word < kWords; ++word) {
            words[word] = gather_word(from, source.step, word * kScalesPerWord, cleared ? 0 : count);
        }
        u32* to = copy.target.at(group, row, copy.packs ? first / kScalesPerWord : first);
#pragma unroll
        for (int block = 0; block < kWords * kScalesPerWord; ++block) {
            const u32 word = words[block / kScalesPerWord];
            if (block < count && (!copy.packs || block % kScalesPerWord == 0)) {
                *to = copy.packs ? word : unpacked_scale(word, block % kScalesPerWord);
                to += copy.target.column_stride;
            }
        }
    });
}

}  // namespace gemmsmith::generic
