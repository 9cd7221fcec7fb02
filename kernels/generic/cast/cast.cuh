// Casts a GEMM's result from its workspace into d. A warp takes a chunk of a row at a time, in two passes of a run for
// each lane, whose loads are in flight together.
#pragma once

#include "kernels/generic/cast/params.h"
#include "kernels/generic/quantize/runs.cuh"
#include "kernels/ptx/lanes.cuh"

namespace gemmsmith::generic {

static_assert(kCastRun == kQuantizeRun);

// A grid-stride loop of warps. The whole warp calls visit(matrix, row, the lane's column, its run). Elements past the
// row's end are zeros.
template <DType kSource, typename Visit>
DEVICE_INLINE void visit_runs(const CastRows& place, const Visit& visit) {
    constexpr int kPasses = kCastChunk / kCastRun / 32;
    const u32 across = ceil_div(place.columns, kCastChunk);
    const u32 warps = gridDim.x * (kCastThreads / 32);
#pragma unroll 1
    for (u32 chunk = blockIdx.x * (kCastThreads / 32) + warp_index(); chunk < place.chunks(); chunk += warps) {
        const auto matrix = static_cast<int>(chunk / across / place.rows);
        const auto row = static_cast<int>(chunk / across % place.rows);
        if (row >= place.written_rows<WarpLanes>(matrix)) {
            continue;
        }
        const int first = static_cast<int>(chunk % across) * kCastChunk + lane_index() * kCastRun;
        Run<kSource> runs[kPasses];
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const int column = first + pass * 32 * kCastRun;
            runs[pass].template load<true>(place.source.at(matrix, row, column), 0, place.columns - column);
        }
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const int column = first + pass * 32 * kCastRun;
            float values[kCastRun];
#pragma unroll
            for (int i = 0; i < kCastRun; ++i) {
                values[i] = column + i < place.columns ? runs[pass][i] : 0;
            }
            visit(matrix, row, column, values);
        }
    }
}

DEVICE_INLINE void cast_to_fp8(const StepParams<Fp8Cast>& params) {
    const Fp8Cast& step = params.step;
    int clamped_count = 0;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    visit_runs<DType::kBF16>(step.place, [&](int matrix, int row, int column, float(&values)[kCastRun]) {
#pragma unroll
        for (float& value : values) {
            clamped_count += fabsf(value) > step.clamp ? 1 : 0;
            value = step.clamped(value);
        }
        const float magnitude = step.block == kScaleBlock ? ptx::block_magnitude<kScaleBlock / kCastRun>(values)
                                                          : ptx::block_magnitude<kMxScaleBlock / kCastRun>(values);
        const float scale = step.scale_for(magnitude);
        const float factor = 1 / scale;
        const int count = step.place.columns - column;
        store_codes<false>(step.place.target.at(matrix, row, column),
                           encode_run([&](int i) { return values[i] * factor; }), count);
        if (count > 0 && (column & (step.block - 1)) == 0) {
            step.store_scale(matrix, row, column, scale);
        }
    });
    if (step.clamped_count != nullptr) {
        const int total = running_sum(clamped_count);
        if (lane_index() == 31 && total != 0) {
            atomicAdd(step.clamped_count, total);
        }
    }
}

DEVICE_INLINE void round_stochastically(const StepParams<StochasticRounding>& params) {
    const CastRows& place = params.step.place;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    visit_runs<DType::kFP32>(place, [&](int matrix, int row, int column, const float(&values)[kCastRun]) {
        u32 bits[kCastRun];
#pragma unroll
        for (int i = 0; i < kCastRun; ++i) {
            bits[i] = __float_as_uint(values[i]);
        }
        StochasticRounding::round(bits, column);
        StochasticRounding::round(bits + StochasticRounding::kValues, column + StochasticRounding::kValues);
        u8* to = place.target.at(matrix, row, column);
        if (column + kCastRun <= place.columns && reinterpret_cast<u64>(to) % sizeof(uint4) == 0) {
            const auto pair = [&](int i) { return bits[i] | bits[i + 1] << 16; };
            ptx::store_global_128(to, {pair(0), pair(2), pair(4), pair(6)});
            return;
        }
#pragma unroll
        for (int i = 0; i < kCastRun; ++i) {
            if (column + i < place.columns) {
                ptx::store_global_16(to + 2 * i, static_cast<u16>(bits[i]));
            }
        }
    });
}

}  // namespace gemmsmith::generic
