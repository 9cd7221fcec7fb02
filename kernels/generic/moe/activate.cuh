// SwiGLU and requantising, when they are not fused into the first GEMM's epilogue.
#pragma once

#include "kernels/generic/moe/rows.cuh"

namespace gemmsmith::generic::moe {

DEVICE_INLINE void activate(const StepParams<SwigluStep>& params) {
    constexpr int kRuns = kLaneColumns / kInterleavedRun;
    const SwigluStep& step = params.step;
    const Gating& gating = step.gating;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    visit_chunks(ptx::load_global(*step.rows), gating.h.columns, [&](int row, int chunk) {
        const int column = chunk + kLaneColumns * lane_index();
        const float weight = __uint_as_float(ptx::load_global_32(gating.row_weights + row));
        uint4 gates[kRuns];
        uint4 ups[kRuns];
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            const int first = column + run * kInterleavedRun;
            gates[run] = load_vector<2>(step.gate, row, step.source_column(first), gating.h.columns - first);
            ups[run] = load_vector<2>(step.up, row, step.source_column(first), gating.h.columns - first);
        }
        float values[kLaneColumns];
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            float gate[kInterleavedRun];
            float up[kInterleavedRun];
            widen<DType::kBF16>(gates[run], gate);
            widen<DType::kBF16>(ups[run], up);
#pragma unroll
            for (int i = 0; i < kInterleavedRun; ++i) {
                values[run * kInterleavedRun + i] = ptx::swiglu(gate[i], up[i], gating.clamp) * weight;
            }
        }
        store(encode(values, gating.h), gating.h, row, column);
    });
}

// Runs before the first GEMM, when the weights are interleaved and their scales are in the original order.
DEVICE_INLINE void spread_scales(const StepParams<ScaleSpreading>& params) {
    const ScaleSpreading& step = params.step;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    visit_chunks(step.lines(), step.rows, [&](int line, int chunk) {
        const u8* source = step.source_line(line);
#pragma unroll 4
        for (int row = chunk + lane_index(); row < smaller(chunk + kWarpColumns, step.rows); row += 32) {
            step.target[i64{line} * step.rows + row] = ptx::load_global_32(source + step.source_offset(row));
        }
    });
}

}  // namespace gemmsmith::generic::moe
