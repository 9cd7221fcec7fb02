#include "dispatch/moe.h"

#include <algorithm>

#include "backends/generic/gemm_params.h"
#include "dispatch/arena.h"
#include "dispatch/linear.h"
#include "dispatch/moe_slots.h"
#include "dispatch/operations.h"
#include "dispatch/run.h"
#include "dispatch/workspace.h"
#include "launch/request.h"

namespace gemmsmith::dispatch {
namespace {

// Operand a of either GEMM, with a row for each slot. It is quantised if the weights are.
OperandBuffer take_activations(Arena& arena, const MoeProblem& problem, i64 columns, const Operand& weight, int block,
                               bool has_powers_of_two) {
    const int rows = problem.routing.slots();
    if (!problem.w_gate_up.format.has_scales()) {
        return {.values = arena.take_rows(rows, columns, DType::kBF16), .format = {.element = DType::kBF16}};
    }
    const bool packs = block == kMxScaleBlock && has_powers_of_two && wants_packed_input(weight.format);
    return arena.take_quantised(rows, columns,
                                {.scale = packs ? ScaleType::kUE8M0 : ScaleType::kFP32, .block_k = block});
}

OperandBuffer take_x(Arena& arena, const MoeProblem& problem) {
    const Activations& x = problem.x;
    const bool has_powers_of_two = x.is_quantised() ? x.scales.type == DType::kInt32 : x.ue8m0;
    return take_activations(arena, problem, x.columns, problem.w_gate_up, x.block, has_powers_of_two);
}

// MXFP4 weights are 2.8 times as fast with 1x128 blocks as with 1x32, on an H200. With powers of two as scales, that
// changes only values under 2^-13 of the largest in their block.
OperandBuffer take_h(Arena& arena, const MoeProblem& problem) {
    const int block = problem.w_down.format.is_fp4() ? kScaleBlock : problem.x.block;
    return take_activations(arena, problem, problem.intermediate, problem.w_down, block, problem.x.ue8m0);
}

// The tuned GEMMs do not read shuffled scales. Those of 32 bits are copied into order, which for MXFP4 is a sixteenth
// of the weight's bytes. The copy is not kept between calls, since servers change experts in place.
bool needs_unshuffling(const Operand& weight) {
    return weight.format.has_shuffled_scales() && bytes_of(weight.scales.dtype) == sizeof(u32);
}

// For ScaleSpreading's result.
Buffer take_row_scales(Arena& arena, const MoeProblem& problem, const Operand& weight, i64 n, int k) {
    const i64 per_expert = n * scale_columns(weight, k);
    return arena.take(problem.routing.experts * per_expert,
                      {.dtype = weight.scales.dtype, .row_stride = 1, .column_stride = n, .group_stride = per_expert});
}

// Has the GEMM read b's scales from `spread`, and queues the kernel that writes them.
void spread_scales(GemmProblem& gemm, const Matrix& spread, const CallContext& context) {
    const ScaleSpreading spreading{.source = view_of(gemm.b.scales),
                                   .target = static_cast<u32*>(spread.data),
                                   .experts = static_cast<int>(gemm.groups.count),
                                   .rows = static_cast<int>(gemm.n),
                                   .columns = scale_columns(gemm.b, static_cast<int>(gemm.k)),
                                   .is_shuffled = gemm.b.format.has_shuffled_scales(),
                                   .ends = gemm.groups.layout};
    run_step(gemm.call, gemm.device, spreading, context);
    gemm.b.scales = spread;
    gemm.b.format.layout = ScaleLayout::kPlain;
    gemm.b.format.block_rows = 1;
}

struct Layout {
    Buffer ends, places, slot_rows, row_weights;  // as in Routing
    Buffer row_tokens;                            // absent unless the first GEMM gathers its rows
    OperandBuffer h;                              // the result of the gate function
    OperandBuffer x;       // the tokens, sorted by expert; with row_tokens, only their scales are
    Buffer gate_up;        // absent if the gate is the first GEMM's epilogue
    Buffer spread_scales;  // absent unless ScaleSpreading runs
    Buffer down_scales;    // likewise, for w_down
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
        spread_scales(gemm, spread, context);
        gemm.constant_weights = gemm.groups.constant_layout = false;  // the kernel just before it writes these scales
    }
    run(gemm, context);
    GatingStep step = generic::gating_step_of(gated, gemm.d);
    step.h.block = layout.h.format.block_k;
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
                  .h = take_h(arena, problem)};
    if (needs_unshuffling(problem.w_down)) {
        layout.down_scales = take_row_scales(arena, problem, problem.w_down, problem.x.columns, problem.intermediate);
    }
    Arena overlay = arena;
    layout.down = overlay.take_rows(slots, problem.x.columns, DType::kBF16);
    layout.x = take_x(arena, problem);
    Arena gathering = arena;
    Layout gathered = layout;
    gathered.row_tokens = gathering.take(slots);
    // Interleaved weights always take the gated epilogue, so `fuses` would not weigh the gather. With 4096 tokens that
    // loses a tenth on an H200.
    const bool can_gather = problem.routing.top_k > 1 && !problem.interleaved;
    const bool gates = layout.h.format == kFp8Rows && layout.x.format == kFp8Rows && problem.gate.fits_epilogue() &&
                       fuses(gated_gemm(problem, layout, nullptr), context);
    if (can_gather && gates && fuses(gated_gemm(problem, gathered, nullptr), context)) {
        gathered.bytes = std::max(gathering.bytes, overlay.bytes);
        return gathered;
    }
    gathered.gate_up = gathering.take_rows(slots, n, DType::kBF16);
    // Short tiles have no gated epilogue. Where they gather, that saves at least as much.
    if (can_gather && fuses(ungated(gated_gemm(problem, gathered, nullptr), gathered, nullptr), context)) {
        layout = gathered;
        arena = gathering;
    } else if (!gates) {
        layout.gate_up = arena.take_rows(slots, n, DType::kBF16);
        // A block of interleaved rows holds gate and up rows, whose scales differ. One scale for each row, or for the
        // whole matrix, needs no spreading.
        if (needs_unshuffling(problem.w_gate_up) || (problem.interleaved && problem.w_gate_up.format.block_rows > 1)) {
            layout.spread_scales = take_row_scales(arena, problem, problem.w_gate_up, n, problem.x.columns);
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

    const Matrix down = layout.down.in(workspace);
    GemmProblem second = expert_gemm(problem, layout.ends.in(workspace), layout.h.in(workspace), problem.w_down, hidden,
                                     problem.intermediate, down);
    if (layout.down_scales.is_present()) {  // before the first GEMM, so that the second's weights stay constant
        spread_scales(second, layout.down_scales.in(workspace), context);
    }
    if (const GemmProblem gated = gated_gemm(problem, layout, workspace); !layout.gate_up.is_present()) {
        run(gated, context);
    } else {
        run_unfused(problem, gated, layout, workspace, context);
    }
    run(second, context);

    const Combination combination{.source = view_of(down),
                                  .slot_rows = view_of({routing.slot_rows, DType::kInt32, routing.top_k, 1}),
                                  .target = problem.out,
                                  .tokens = routing.tokens,
                                  .top_k = routing.top_k,
                                  .rows = routing.slots(),
                                  .columns = hidden,
                                  .bias = view_of(problem.gate.down_bias),
                                  .routed = {routing.ends, routing.row_weights, routing.experts},
                                  .constant_slot_rows = true};
    run_step(problem.call, problem.device, combination, context);
}

}  // namespace gemmsmith::dispatch
