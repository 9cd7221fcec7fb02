// The gate function and requantising, when they are not fused into the first GEMM's epilogue.
#pragma once

#include "kernels/generic/moe/rows.cuh"
#include "kernels/ptx/lanes.cuh"

namespace gemmsmith::generic::moe {

// Two vectors of the source give kInterleavedRun columns of h. They are the gates and the ups, unless gate and up
// alternate one by one: then they are neighbours, and each holds both.
struct SourceVectors {
    int columns[2];
    int counts[2];  // of the elements that are inside the row
    bool is_aligned;

    DEVICE_INLINE SourceVectors(const GatingStep& step, int column, bool alternates) {
        const int count = smaller(step.h.columns - column, kInterleavedRun);
        const int offset = step.interleaved_run == 0 ? step.h.columns : kInterleavedRun;
        columns[0] = step.interleaved_run == 0 ? column : 2 * column;
        columns[1] = columns[0] + offset;
        counts[0] = alternates ? 2 * count : count;
        counts[1] = alternates ? 2 * count - kInterleavedRun : (step.function.has_up() ? count : 0);
        is_aligned = offset % kInterleavedRun == 0;
    }

    // The matrix, as that vector may be read from it.
    [[nodiscard]] DEVICE_INLINE TypedView view(TypedView matrix, int vector) const {
        matrix.has_vectors = matrix.has_vectors && (vector == 0 || is_aligned);
        return matrix;
    }
};

// Only the general kernel takes a bias, or gate and up that alternate one by one.
template <bool kGeneral>
DEVICE_INLINE void activate(const StepParams<GatingStep>& params) {
    constexpr int kRuns = kLaneColumns / kInterleavedRun;
    const GatingStep& step = params.step;
    const bool alternates = kGeneral && step.interleaved_run == 1;
    const bool has_bias = kGeneral && step.bias.data != nullptr;
    if (params.pdl_trigger_early) {
        ptx::launch_dependents();
    }
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    visit_chunks(step.rows<WarpLanes>(), step.h.columns, [&](int row, int chunk) {
        const int column = chunk + kLaneColumns * lane_index();
        const float* weights = step.routed.weights;
        const float weight = weights == nullptr ? 1 : __uint_as_float(ptx::load_global_32(weights + row));
        uint4 loaded[kRuns][2];
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            const SourceVectors from(step, column + run * kInterleavedRun, alternates);
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                loaded[run][i] = load_vector<2>(from.view(step.source, i), row, from.columns[i], from.counts[i]);
            }
        }
        const int expert = has_bias ? step.routed.expert_of<WarpLanes>(row) : 0;
        float inputs[kRuns][2 * kInterleavedRun];
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            const SourceVectors from(step, column + run * kInterleavedRun, alternates);
            float sums[2 * kInterleavedRun];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                widen<DType::kBF16>(loaded[run][i], sums + i * kInterleavedRun);
                if (has_bias) {
                    float bias[kInterleavedRun];
                    load_eight(from.view(step.bias, i), expert, from.columns[i], from.counts[i], bias);
#pragma unroll
                    for (int j = 0; j < kInterleavedRun; ++j) {
                        sums[i * kInterleavedRun + j] += bias[j];
                    }
                }
            }
#pragma unroll
            for (int i = 0; i < 2 * kInterleavedRun; ++i) {
                inputs[run][i] = alternates ? sums[i % kInterleavedRun * 2 + i / kInterleavedRun] : sums[i];
            }
        }
        // Past the row's end gate and up are 0, which every function takes to 0.
        float values[kLaneColumns];
        with_gate_function(step.function, [&](const auto& apply) {
#pragma unroll
            for (int i = 0; i < kLaneColumns; ++i) {
                const float* gate = &inputs[i / kInterleavedRun][i % kInterleavedRun];
                values[i] = apply(gate[0], gate[kInterleavedRun]) * weight;
            }
        });
        const LaneActivations h = encode(values, step.h);
        store_values(h, step.h, row, column);
        store_scale(h, step.h, row, column);
    });
}

// Runs before the first GEMM, when a weight's scales are not in the order of its rows.
DEVICE_INLINE void spread_scales(const StepParams<ScaleSpreading>& params) {
    const ScaleSpreading& step = params.step;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    visit_chunks(step.lines(), step.rows, [&](int line, int chunk) {
        const int expert = line / step.columns;
        if (ptx::load_global(step.ends[expert]) == (expert == 0 ? 0 : ptx::load_global(step.ends[expert - 1]))) {
            return;
        }
        const u8* source = step.source_line(line);
#pragma unroll 4
        for (int row = chunk + lane_index(); row < smaller(chunk + kWarpColumns, step.rows); row += 32) {
            step.target[i64{line} * step.rows + row] = ptx::load_global_32(source + step.source_offset(row));
        }
    });
}

}  // namespace gemmsmith::generic::moe
