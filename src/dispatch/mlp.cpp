#include "dispatch/mlp.h"

#include "backends/generic/gemm_params.h"
#include "dispatch/arena.h"
#include "dispatch/operations.h"
#include "dispatch/run.h"
#include "dispatch/workspace.h"

namespace gemmsmith::dispatch {
namespace {

struct Layout {
    OperandBuffer h;  // the result of the gate function
    OperandBuffer x;
    Buffer gate_up;  // absent if the gate is the first GEMM's epilogue
    i64 bytes = 0;
};

// Both GEMMs may load their first weights before their PDL wait: unless the caller has promised that those are
// constant, the quantiser triggers PDL only after every earlier kernel has finished.
GemmProblem layer_gemm(const MlpProblem& problem, const Operand& a, const Operand& b, i64 n, i64 k, const Matrix& d) {
    return {.call = problem.call,
            .device = problem.device,
            .m = problem.rows,
            .n = n,
            .k = k,
            .a = a,
            .b = b,
            .d = d,
            .constant_weights = true};
}

// The first GEMM with the gate as its epilogue, which writes h.
GemmProblem gated_gemm(const MlpProblem& problem, const Layout& layout, std::byte* workspace) {
    GemmProblem gemm =
        layer_gemm(problem, layout.x.in(workspace), problem.w_gate_up, problem.gate.first_width(problem.intermediate),
                   problem.hidden, layout.h.values.in(workspace));
    gemm.epilogue.swiglu = {.d_scales = layout.h.scales.in(workspace), .function = problem.gate.function};
    return gemm;
}

// Runs a gated GEMM as a plain GEMM into `gate_up` and an activation kernel.
void run_unfused(const GemmProblem& gated, const LayerGate& gate, const Matrix& gate_up, const CallContext& context) {
    GemmProblem gemm = gated;
    gemm.d = gate_up;
    gemm.epilogue = {.bias = gate.gate_up_bias};
    run(gemm, context);
    GatingStep step = generic::gating_step_of(gated, gate_up);
    step.interleaved_run = gate.alternating_rows ? 1 : 0;
    run_step(gemm.call, gemm.device, step, context);
}

Layout lay_out(const MlpProblem& problem, const CallContext& context) {
    Arena arena;
    Layout layout{.h = arena.take_quantised(problem.rows, problem.intermediate),
                  .x = arena.take_quantised(problem.rows, problem.hidden)};
    if (!problem.gate.fits_epilogue() || !fuses_gating(gated_gemm(problem, layout, nullptr), context)) {
        layout.gate_up = arena.take_rows(problem.rows, problem.gate.first_width(problem.intermediate), DType::kBF16);
    }
    layout.bytes = arena.bytes;
    return layout;
}

}  // namespace

void run(const MlpProblem& problem, const CallContext& context) {
    const Layout layout = lay_out(problem, context);
    Workspace allocation(problem.call, "scratch", layout.bytes, problem.device, context);
    std::byte* workspace = allocation.data();

    const Operand x = layout.x.in(workspace);
    const Quantization quantization{.config = {.type = problem.x.dtype, .plain = ScaleSpan::kAlongRow},
                                    .source = view_of(problem.x),
                                    .plain = {view_of(x.values), view_of(x.scales)},
                                    .rows = static_cast<int>(problem.rows),
                                    .columns = static_cast<int>(problem.hidden),
                                    .pdl_trigger_early = problem.constant_weights};
    run_step(problem.call, problem.device, quantization, context);

    if (const GemmProblem gated = gated_gemm(problem, layout, workspace); !layout.gate_up.is_present()) {
        run(gated, context);
    } else {
        run_unfused(gated, problem.gate, layout.gate_up.in(workspace), context);
    }
    GemmProblem down = layer_gemm(problem, layout.h.in(workspace), problem.w_down, problem.out_columns,
                                  problem.intermediate, problem.out);
    down.epilogue = {.bias = problem.gate.down_bias, .c = problem.residual};
    run(down, context);
}

}  // namespace gemmsmith::dispatch
