// Expands FP4 that no GEMM kernel can read in place, and converts scales that come as plain UE8M0 bytes. Both kernels
// are grid-stride loops whose threads share nothing.
#pragma once

#include "kernels/generic/load_strided.cuh"
#include "kernels/generic/scales/params.h"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/convert.cuh"
#include "kernels/ptx/lanes.cuh"
#include "kernels/ptx/memory.cuh"

namespace gemmsmith::generic {

template <typename Visit>
DEVICE_INLINE void grid_stride_loop(i64 count, const Visit& visit) {
    for (i64 index = i64{blockIdx.x} * kScaleThreads + threadIdx.x; index < count;
         index += i64{gridDim.x} * kScaleThreads) {
        visit(index);
    }
}

DEVICE_INLINE void expand_fp4(const StepParams<Fp4Expansion>& params) {
    constexpr int kChunk = Fp4Expansion::kChunk;
    const Fp4Expansion& expansion = params.step;
    const int across = expansion.chunks_in_row();
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    grid_stride_loop(expansion.chunks(), [&](i64 index) {
        const i64 row = index / across;  // over all groups
        const int first = static_cast<int>(index % across) * kChunk;
        const u8* from =
            expansion.source.at(static_cast<int>(row / expansion.rows), static_cast<int>(row % expansion.rows), 0) +
            first;
        const int count = expansion.row_bytes - first;
        uint2 words;
        if (count >= kChunk && reinterpret_cast<u64>(from) % kChunk == 0) {
            words = ptx::load_global_64(from);
        } else {
            u32 gathered[2] = {};
            load_strided<1, 2>(gathered, from, 1, count);
            words = {gathered[0], gathered[1]};
        }
        ptx::store_global_128(expansion.target + 2 * kChunk * index,
                              {ptx::widen_fp4<0, DType::kE4M3>(words.x), ptx::widen_fp4<1, DType::kE4M3>(words.x),
                               ptx::widen_fp4<0, DType::kE4M3>(words.y), ptx::widen_fp4<1, DType::kE4M3>(words.y)});
    });
}

// Adjacent threads take adjacent rows, so that they write whole sectors of an MN-major target.
DEVICE_INLINE void convert_scale_bytes(const StepParams<ScaleConversion>& params) {
    const ScaleConversion& step = params.step;
    const ScaleCopy& copy = step.copy;
    const int across = byte_runs_in_row(copy);
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    grid_stride_loop(byte_runs(copy), [&](i64 index) {
        const int row = static_cast<int>(index % copy.rows);
        const int group = static_cast<int>(index / copy.rows / across);
        const int first = static_cast<int>(index / copy.rows % across) * kByteRunWords * kScalesPerWord;
        const int count = copy.source_columns - first;
        const bool cleared = step.clears_gaps && !step.row_ends.holds<WarpLanes>(row, copy.rows);
        u32 words[kByteRunWords] = {};
        load_strided<1, kByteRunWords>(words, copy.source.at(group, row, first), copy.source.column_stride,
                                       cleared ? 0 : count);
        u8* to = copy.target.at(group, row, step.packs ? first / kScalesPerWord : first);
#pragma unroll
        for (int block = 0; block < kByteRunWords * kScalesPerWord; ++block) {
            const u32 word = words[block / kScalesPerWord];
            if (block < count && (!step.packs || block % kScalesPerWord == 0)) {
                *reinterpret_cast<u32*>(to) = step.packs ? word : unpacked_scale(word, block % kScalesPerWord);
                to += copy.target.column_stride;
            }
        }
    });
}

}  // namespace gemmsmith::generic
