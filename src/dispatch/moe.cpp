#include "dispatch/moe.h"

#include <algorithm>

#include "backends/generic/gemm_params.h"
#include "dispatch/arena.h"
#include "dispatch/moe_slots.h"
#include "dispatch/operations.h"
#include "dispatch/run.h"
#include "dispatch/workspace.h"
#include "launch/request.h"

namespace gemmsmith::dispatch {
namespace {

// Operand a of either GEMM, with a row for each slot. It is quantised if the weights are.
OperandBuffer take_activations(Arena& arena, const MoeProblem& problem, i64 columns) {
    const int rows = problem.routing.slots();
    if (!problem.w_gate_up.format.has_scales()) {
        return {.values = arena.take_rows(rows, columns, DType::kBF16), .format = {.element = DType::kBF16}};
    }
    return arena.take_quantised(rows, columns, problem.x.block);
}

struct Layout {
    Buffer ends, places, slot_rows, row_weights;  // as in Routing
    Buffer row_tokens;                            // absent unless the first GEMM gathers its rows
    OperandBuffer h;                              // the result of the gate function
    OperandBuffer x;       // the tokens, sorted by expert; with row_tokens, only their scales are
    Buffer gate_up;        // absent if the gate is the first GEMM's epilogue
    Buffer spread_scales;  // absent unless ScaleSpreading runs
    Buffer down;           // lies over the buffers of the first GEMM, which are dead by then
    i64 bytes = 0;
};

// A GEMM starts only after the gather has passed its PDL wait. The routing and the weights are complete by then, so the
// GEMM may find its tiles and load its first weights while the kernels before it still run.
GemmProblem expert_gemm(const MoeProblem& problem, const Matrix& ends, const Operand& a, const Operand& b, i64 n, i64 k,
                        const Matrix& d) {
    return {.call = problem.call,
            .device = problem.device,
            .m = problem.routing.slots(),
            .n = n,
            .k = k,
            .a = a,
            .b = b,
            .d = d,
            .constant_weights = true,
            .groups = {.kind = Grouping::kRowEnds,
                       .count = problem.routing.experts,
                       .layout = static_cast<const int*>(ends.data),
                       .expected_rows = problem.expected_rows,
                       .constant_layout = true}};
}

// The first GEMM with the gate as its epilogue, which writes h.
GemmProblem gated_gemm(const MoeProblem& problem, const Layout& layout, std::byte* workspace) {
    GemmProblem gemm =
        expert_gemm(problem, layout.ends.in(workspace), layout.x.in(workspace), problem.w_gate_up,
                    problem.gate.first_width(problem.intermediate), problem.x.columns, layout.h.values.in(workspace));
    gemm.epilogue.swiglu = {.d_scales = layout.h.scales.in(workspace),
                            .row_weights = static_cast<const float*>(layout.row_weights.in(workspace).data),
                            .function = problem.gate.function,
                            .interleaved = problem.interleaved,
                            .ue8m0 = problem.x.ue8m0};
    if (layout.row_tokens.is_present()) {
        gemm.groups.row_sources = static_cast<const int*>(layout.row_tokens.in(workspace).data);
    }
    return gemm;
}

// The same GEMM, up to the gate.
GemmProblem ungated(GemmProblem gemm, const Layout& layout, std::byte* workspace) {
    gemm.d = layout.gate_up.in(workspace);
    gemm.epilogue = {};
    return gemm;
}

// Runs a gated GEMM as a plain GEMM and an activation kernel.
void run_unfused(const MoeProblem& problem, const GemmProblem& gated, const Layout& layout, std::byte* workspace,
                 const CallContext& context) {
    GemmProblem gemm = ungated(gated, layout, workspace);
    if (const Matrix spread = layout.spread_scales.in(workspace); spread.data != nullptr) {
        const ScaleSpreading spreading{.source = view_of(gemm.b.scales),
                                       .target = static_cast<u32*>(spread.data),
                                       .experts = static_cast<int>(gemm.groups.count),
                                       .rows = static_cast<int>(gemm.n),
                                       .columns = scale_columns(gemm.b, static_cast<int>(gemm.k))};
        run_step(gemm.call, gemm.device, spreading, context);
        gemm.b.scales = spread;
        gemm.b.format.block_rows = 1;
        gemm.constant_weights = gemm.groups.constant_layout = false;  // the kernel just before it writes these scales
    }
    run(gemm, context);
    GatingStep step = generic::gating_step_of(gated, gemm.d);
    step.bias = view_of(problem.gate.gate_up_bias);
    step.interleaved_run = problem.gate.alternating_rows ? 1 : step.interleaved_run;
    run_step(gemm.call, gemm.device, step, context);
}

Layout lay_out(const MoeProblem& problem, const CallContext& context) {
    const int slots = problem.routing.slots();
    const i64 n = problem.gate.first_width(problem.intermediate);
    Arena arena;
    Layout layout{.ends = arena.take(problem.routing.experts),
                  .places = arena.take(slots),
                  .slot_rows = arena.take(slots),
                  .row_weights = arena.take(slots),
                  .h = take_activations(arena, problem, problem.intermediate)};
    Arena overlay = arena;
    layout.down = overlay.take_rows(slots, problem.x.columns, DType::kBF16);
    layout.x = take_activations(arena, problem, problem.x.columns);
    Arena gathering = arena;
    Layout gathered = layout;
    gathered.row_tokens = gathering.take(slots);
    const bool can_gather = problem.routing.top_k > 1;
    const bool gates = layout.h.format.has_scales() && problem.gate.fits_epilogue() &&
                       fuses(gated_gemm(problem, layout, nullptr), context);
    if (can_gather && gates && fuses(gated_gemm(problem, gathered, nullptr), context)) {
        gathered.bytes = std::max(gathering.bytes, overlay.bytes);
        return gathered;
    }
    gathered.gate_up = gathering.take_rows(slots, n, DType::kBF16);
    // Short tiles have no gated epilogue. Where they gather, that saves at least as much.
    if (can_gather && !problem.interleaved &&
        fuses(ungated(gated_gemm(problem, gathered, nullptr), gathered, nullptr), context)) {
        layout = gathered;
        arena = gathering;
    } else if (!gates) {
        layout.gate_up = arena.take_rows(slots, n, DType::kBF16);
        // A block of interleaved rows holds gate and up rows, whose scales differ. One scale for each row, or for the
        // whole matrix, needs no spreading.
        if (problem.interleaved && problem.w_gate_up.format.block_rows > 1) {
            const i64 per_expert = n * scale_columns(problem.w_gate_up, problem.x.columns);
            layout.spread_scales =
                arena.take(problem.routing.experts * per_expert, {.dtype = problem.w_gate_up.scales.dtype,
                                                                  .row_stride = 1,
                                                                  .column_stride = n,
                                                                  .group_stride = per_expert});
        }
    }
    layout.bytes = std::max(arena.bytes, overlay.bytes);
    return layout;
}

}  // namespace

void run(const MoeProblem& problem, const CallContext& context) {
    const launch::PinnedSettings pinned;
    if (run_slot_by_slot(problem, context)) {
        return;
    }
    const Layout layout = lay_out(problem, context);
    Workspace allocation(problem.call, "scratch", layout.bytes, problem.device, context);
    std::byte* workspace = allocation.data();
    const int hidden = problem.x.columns;

    Routing routing = problem.routing;
    routing.ends = static_cast<int*>(layout.ends.in(workspace).data);
    routing.places = static_cast<int*>(layout.places.in(workspace).data);
    routing.slot_rows = static_cast<int*>(layout.slot_rows.in(workspace).data);
    routing.row_weights = static_cast<float*>(layout.row_weights.in(workspace).data);
    routing.row_tokens = static_cast<int*>(layout.row_tokens.in(workspace).data);
    const Operand x = layout.x.in(workspace);
    const Activations rows{view_of(x.values), view_of(x.scales), hidden, problem.x.block, problem.x.ue8m0};
    run_step(problem.call, problem.device, Gather{.routing = routing, .tokens = problem.x, .rows = rows}, context);

    if (const GemmProblem gated = gated_gemm(problem, layout, workspace); !layout.gate_up.is_present()) {
        run(gated, context);
    } else {
        run_unfused(problem, gated, layout, workspace, context);
    }
    const Matrix down = layout.down.in(workspace);
    run(expert_gemm(problem, layout.ends.in(workspace), layout.h.in(workspace), problem.w_down, hidden,
                    problem.intermediate, down),
        context);

    const Combination combination{.source = view_of(down),
                                  .slot_rows = view_of({routing.slot_rows, DType::kInt32, routing.top_k, 1}),
                                  .target = problem.out,
                                  .tokens = routing.tokens,
                                  .top_k = routing.top_k,
                                  .rows = routing.slots(),
                                  .columns = hidden,
                                  .bias = view_of(problem.gate.down_bias),
                                  .routed = {routing.ends, routing.row_weights, routing.experts}};
    run_step(problem.call, problem.device, combination, context);
}

}  // namespace gemmsmith::dispatch
