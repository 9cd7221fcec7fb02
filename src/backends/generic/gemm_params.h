// The parts of a GEMM kernel's parameters and name that are the same in every backend.
#pragma once

#include "core/view_of.h"
#include "kernels/generic/moe/params.h"
#include "launch/request.h"

namespace gemmsmith::generic {

// Kernels multiply the group stride by each tile's group, so it is 0 where all groups share one matrix.
inline MatrixView grouped_view(const Matrix& matrix, int matrices) {
    MatrixView view = view_of(matrix);
    view.group_stride = matrices == 1 ? 0 : view.group_stride;
    return view;
}

// A scale that spans all rows or all of K is read again for each block of them, with a stride of 0.
inline MatrixView scale_view(const Operand& operand, int matrices) {
    MatrixView view = grouped_view(operand.scales, matrices);
    view.row_stride = operand.format.block_rows == kWholeExtent ? 0 : view.row_stride;
    view.column_stride = operand.format.block_k == kWholeExtent ? 0 : view.column_stride;
    return view;
}

inline OutputParams output_params(const GemmProblem& problem) {
    const Epilogue& epilogue = problem.epilogue;
    const int matrices = launch::d_matrices(problem.groups.kind, problem.groups.count);
    const MatrixView d = grouped_view(problem.d, matrices);
    const MatrixView c = grouped_view(epilogue.c, matrices);
    const TypedView bias = view_of(epilogue.bias);
    return {.d = d.data,
            .c = c.data,
            .bias = bias.data,
            .d_stride = d.row_stride,
            .d_group_stride = d.group_stride,
            .c_stride = c.row_stride,
            .c_group_stride = c.group_stride,
            .bias_stride = bias.column_stride,
            .alpha = epilogue.alpha,
            .beta = epilogue.beta,
            .gaps = epilogue.gaps,
            .bias_type = bias.type,
            .affine = bias.data != nullptr || epilogue.alpha != 1};
}

// For a gated GEMM that runs unfused: the step that turns its BF16 gate and up into its d.
inline GatingStep gating_step_of(const GemmProblem& gated, const Matrix& gate_and_up) {
    const Swiglu& swiglu = gated.epilogue.swiglu.value();
    const auto columns = static_cast<int>(gated.n / swiglu.function.inputs());
    return {.source = view_of(gate_and_up),
            .h = {view_of(gated.d), view_of(swiglu.d_scales), columns, gated.a.format.block_k, swiglu.ue8m0},
            .routed = {gated.groups.layout, swiglu.row_weights, static_cast<int>(gated.groups.count)},
            .most_rows = static_cast<int>(gated.m),
            .function = swiglu.function,
            .interleaved_run = swiglu.interleaved ? kInterleavedRun : 0};
}

inline std::string name_suffix(Activation activation) {
    return activation == Activation::kNone ? "" : std::string("_") + name_of(activation);
}

}  // namespace gemmsmith::generic
