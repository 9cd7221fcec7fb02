// Multiplies the operands of an MXFP8 or MXFP4 GEMM by their scales into BF16, so that a BF16 GEMM can take its place.
// That is exact, unless a scale is near either end of its range: then the kernel sets a flag. It is followed by two
// *guarded* GEMMs, of which the flags let only one run: that for the original operands, or that for the copies.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/ue8m0.h"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/convert.cuh"
#include "kernels/sm90/gemm/widen_params.h"

namespace gemmsmith::sm90 {

constexpr int kWidenedByLane = 8;

// With these bytes, every E4M3 value from 2^-9 to 448 becomes a normal BF16. Byte 255 makes NaN, as it should.
constexpr bool keeps_bf16_normal(u32 byte) {
    return (byte >= 10 && byte <= 246) || byte == 255;
}

template <int kHalf>
DEVICE_INLINE u32 scaled_bf16_pair(u32 codes, float scale) {
    const u32 pair = ptx::widen_fp8<DType::kE4M3, kHalf>(codes);
    return ptx::pack_pair<DType::kBF16>(scale * ptx::to_float(pair, DType::kFP16),
                                        scale * ptx::to_float(pair >> 16, DType::kFP16));
}

// A warp widens one run of a row. Returns whether that may have changed one of this lane's values.
template <DType kElement>
DEVICE_INLINE bool widen_run(const WidenedOperand& operand, int row, int first, int k) {
    constexpr int kRoundElements = 32 * kWidenedByLane;
    constexpr int kRounds = WidenParams::kRunElements / kRoundElements;
    constexpr bool kFp4 = kElement == DType::kE2M1;
    first += kWidenedByLane * lane_index();
    const u8* values = operand.values.data + row * operand.values.row_stride;

    uint2 codes[kRounds] = {};
    u32 words[kRounds] = {};
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
        if (const int column = first + round * kRoundElements; column < k) {
            codes[round] =
                kFp4 ? uint2{ptx::load_global_32(values + column / 2), 0} : ptx::load_global_64(values + column);
            words[round] = ptx::load_global_32(operand.scales.at(row, column / kScaleBlock));
        }
    }
    bool may_change = false;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
        const u32 low = kFp4 ? ptx::widen_fp4<0, DType::kE4M3>(codes[round].x) : codes[round].x;
        const u32 high = kFp4 ? ptx::widen_fp4<1, DType::kE4M3>(codes[round].x) : codes[round].y;
        const u32 byte = words[round] >> 8 * (first / kMxScaleBlock % kScalesPerWord) & 0xff;
        const float scale = __uint_as_float(unpacked_scale(byte, 0));
        may_change |= !keeps_bf16_normal(byte) && ((low | high) & 0x7f7f7f7f) != 0;  // zeros get the least scale
        if (const int column = first + round * kRoundElements; column < k) {
            ptx::store_global_128(operand.target + 2 * (i64{row} * k + column),
                                  {scaled_bf16_pair<0>(low, scale), scaled_bf16_pair<1>(low, scale),
                                   scaled_bf16_pair<0>(high, scale), scaled_bf16_pair<1>(high, scale)});
        }
    }
    return may_change;
}

template <DType kElementOfB>
DEVICE_INLINE void widen(const WidenParams& params) {
    constexpr u32 kWarps = WidenParams::kThreads / 32;
    const u32 row_runs = ceil_div(params.k, WidenParams::kRunElements);
    const u32 runs = row_runs * (params.a.rows + params.b.rows);
    bool may_change = false;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
#pragma unroll 1
    for (u32 run = blockIdx.x * kWarps + warp_index(); run < runs; run += gridDim.x * kWarps) {
        const auto row = static_cast<int>(run / row_runs);
        const auto first = static_cast<int>(run % row_runs) * WidenParams::kRunElements;
        may_change |= row < params.b.rows ? widen_run<kElementOfB>(params.b, row, first, params.k)
                                          : widen_run<DType::kE4M3>(params.a, row - params.b.rows, first, params.k);
    }
    const bool in_any_thread = ptx::any_at_barrier<WidenParams::kThreads>(0, may_change);
    if (const u32 flag = blockIdx.x + threadIdx.x * gridDim.x; flag < WidenParams::kFlags) {
        params.flags[flag] = in_any_thread ? 1 : 0;
    }
}

}  // namespace gemmsmith::sm90
