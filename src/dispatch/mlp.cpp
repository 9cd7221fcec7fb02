// Each small step of the layer runs inside a GEMM where that is faster, and the bits are the same either way:
//
//     quantising x   the first GEMM's prologue, with few rows
//     the gate       the first GEMM's epilogue, with many rows; or the second's prologue, with few
#include "dispatch/mlp.h"

#include "dispatch/arena.h"
#include "dispatch/linear.h"
#include "dispatch/run.h"
#include "dispatch/workspace.h"
#include "launch/request.h"

namespace gemmsmith::dispatch {
namespace {

// A buffer is absent where no kernel writes it.
struct Layout {
    OperandBuffer x;
    Buffer gate_up;
    OperandBuffer h;  // the result of the gate function
    i64 bytes = 0;
};

// It writes gate and up, or if the layout has no place for those, h.
GemmProblem first_gemm(const MlpProblem& problem, const Layout& layout, std::byte* workspace) {
    GemmProblem gemm{.call = problem.call,
                     .device = problem.device,
                     .m = problem.rows,
                     .n = problem.gate.first_width(problem.intermediate),
                     .k = problem.hidden,
                     .a = {.format = input_format(problem.w_gate_up.format)},
                     .b = problem.w_gate_up,
                     .d = layout.gate_up.in(workspace),
                     .prologue = Prologue{.source = problem.x},
                     .epilogue = {.bias = problem.gate.gate_up_bias},
                     .constant_weights = problem.constant_weights};
    if (!layout.gate_up.is_present()) {
        gemm.d = layout.h.values.in(workspace);
        gemm.epilogue.swiglu = {.d_scales = layout.h.scales.in(workspace), .function = problem.gate.function};
    }
    return gemm;
}

// Its weights count as constant: the first GEMM triggers PDL only after every earlier kernel has finished.
GemmProblem second_gemm(const MlpProblem& problem, const Layout& layout, std::byte* workspace) {
    GemmProblem gemm{.call = problem.call,
                     .device = problem.device,
                     .m = problem.rows,
                     .n = problem.out_columns,
                     .k = problem.intermediate,
                     .a = {.format = input_format(problem.w_down.format)},
                     .b = problem.w_down,
                     .d = problem.out,
                     .epilogue = {.bias = problem.gate.down_bias, .c = problem.residual},
                     .constant_weights = true};
    if (layout.gate_up.is_present()) {
        gemm.prologue = {.source = layout.gate_up.in(workspace),
                         .gate = problem.gate.function,
                         .alternates = problem.gate.alternating_rows};
    } else {
        gemm.a = layout.h.in(workspace);
    }
    return gemm;
}

Layout lay_out(const MlpProblem& problem, const CallContext& context) {
    const OperandFormat x = input_format(problem.w_gate_up.format);
    const OperandFormat h = input_format(problem.w_down.format);
    Arena arena;
    Layout layout{.x = arena.take_quantised(problem.rows, problem.hidden, x),
                  .h = arena.take_quantised(problem.rows, problem.intermediate, h),
                  .bytes = arena.bytes};
    GemmProblem gated = first_gemm(problem, layout, nullptr);
    gated.prologue.reset();
    gated.a = layout.x.in(nullptr);
    if (problem.gate.fits_epilogue() && x == kFp8Rows && h == kFp8Rows && fuses(gated, context)) {
        return layout;
    }
    arena = {};
    layout = {.gate_up = arena.take_rows(problem.rows, gated.n, DType::kBF16)};
    if (x != kFp8Rows || !fuses(first_gemm(problem, layout, nullptr), context)) {
        layout.x = arena.take_quantised(problem.rows, problem.hidden, x);
    }
    if (h != kFp8Rows || !fuses(second_gemm(problem, layout, nullptr), context)) {
        layout.h = arena.take_quantised(problem.rows, problem.intermediate, h);
    }
    layout.bytes = arena.bytes;
    return layout;
}

}  // namespace

void run(const MlpProblem& problem, const CallContext& context) {
    const launch::PinnedSettings pinned;
    const Layout layout = lay_out(problem, context);
    Workspace allocation(problem.call, "scratch", layout.bytes, problem.device, context);
    std::byte* workspace = allocation.data();
    const auto run_gemm = [&](const GemmProblem& gemm, const OperandBuffer& a) {
        if (gemm.prologue && a.values.is_present()) {
            run_prologue_apart(gemm, a.in(workspace), context);
        } else {
            run(gemm, context);
        }
    };
    run_gemm(first_gemm(problem, layout, workspace), layout.x);
    run_gemm(second_gemm(problem, layout, workspace), layout.h);
}

}  // namespace gemmsmith::dispatch
