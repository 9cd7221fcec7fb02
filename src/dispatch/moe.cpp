#include "dispatch/moe.h"

#include <algorithm>

#include "backends/generic/gemm_params.h"
#include "dispatch/operations.h"
#include "dispatch/run.h"
#include "dispatch/workspace.h"

namespace gemmsmith::dispatch {
namespace {

constexpr int kBufferAlignment = 256;
constexpr int kCacheLineColumns = 128;  // rows that start on a cache line are read in fewer requests
constexpr int kFloatsPerSector = 8;

// A matrix with a place in the workspace. It has no address before the workspace is allocated.
struct Buffer {
    Matrix matrix;
    i64 offset = -1;  // negative when absent

    [[nodiscard]] Matrix in(std::byte* workspace) const {
        Matrix placed = matrix;
        placed.data = workspace == nullptr || offset < 0 ? nullptr : workspace + offset;
        return placed;
    }
};

// Operand a of either GEMM, with a row for each slot.
struct OperandBuffer {
    Buffer values;
    Buffer scales;
    OperandFormat format;

    [[nodiscard]] Operand in(std::byte* workspace) const {
        return {values.in(workspace), scales.in(workspace), format};
    }
};

// Places buffers one after another.
struct Arena {
    i64 bytes = 0;

    Buffer take(i64 elements, const Matrix& matrix = {}) {
        const Buffer buffer{matrix, bytes};
        bytes += round_up(elements * bytes_of(matrix.dtype), kBufferAlignment);
        return buffer;
    }

    Buffer take_rows(i64 rows, i64 columns, DType type) {
        const i64 pitch = round_up(columns, columns < kCacheLineColumns ? kLaneColumns : kCacheLineColumns);
        return take(rows * pitch, {.dtype = type, .row_stride = pitch, .column_stride = 1});
    }

    // Activations are quantised if the weights are.
    OperandBuffer take_activations(const MoeProblem& problem, i64 columns) {
        const int rows = problem.routing.slots();
        if (!problem.w_gate_up.format.has_scales()) {
            return {.values = take_rows(rows, columns, DType::kBF16), .format = {.element = DType::kBF16}};
        }
        const i64 pitch = round_up(rows, kFloatsPerSector);
        return {.values = take_rows(rows, columns, DType::kE4M3),
                .scales = take(pitch * ceil_div(columns, problem.x.block), {.row_stride = 1, .column_stride = pitch}),
                .format = {.scale = ScaleType::kFP32, .block_k = problem.x.block}};
    }
};

struct Layout {
    Buffer ends, places, slot_rows, row_weights;  // as in Routing
    OperandBuffer h;                              // the result of SwiGLU
    OperandBuffer x;                              // the tokens, sorted by expert
    Buffer gate_up;                               // absent if SwiGLU is the first GEMM's epilogue
    Buffer spread_scales;                         // absent unless ScaleSpreading runs
    Buffer down;                                  // lies over x, gate_up and spread_scales, which are dead by then
    i64 bytes = 0;
};

// A GEMM starts only after the kernel before it has passed its own PDL wait. The routing and the weights are complete
// by then, so the GEMM may find its tiles and load its first weights while that kernel still runs.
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

// The first GEMM with SwiGLU as its epilogue, which writes h.
GemmProblem gated_gemm(const MoeProblem& problem, const Layout& layout, std::byte* workspace) {
    GemmProblem gemm = expert_gemm(problem, layout.ends.in(workspace), layout.x.in(workspace), problem.w_gate_up,
                                   i64{2} * problem.intermediate, problem.x.columns, layout.h.values.in(workspace));
    gemm.epilogue.swiglu = {.d_scales = layout.h.scales.in(workspace),
                            .row_weights = static_cast<const float*>(layout.row_weights.in(workspace).data),
                            .function = {.clamp = problem.clamp},
                            .interleaved = problem.interleaved,
                            .ue8m0 = problem.x.ue8m0};
    return gemm;
}

// Runs a gated GEMM as a plain GEMM and an activation kernel.
void run_unfused(const GemmProblem& gated, const Layout& layout, std::byte* workspace, const CallContext& context) {
    GemmProblem gemm = gated;
    gemm.d = layout.gate_up.in(workspace);
    gemm.epilogue = {};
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
    const int* rows = gemm.groups.layout + gemm.groups.count - 1;
    run_step(gemm.call, gemm.device, generic::swiglu_step_of(gated, gemm.d, rows), context);
}

Layout lay_out(const MoeProblem& problem, const CallContext& context) {
    const int slots = problem.routing.slots();
    const i64 n = i64{2} * problem.intermediate;
    Arena arena;
    Layout layout{.ends = arena.take(problem.routing.experts),
                  .places = arena.take(slots),
                  .slot_rows = arena.take(slots),
                  .row_weights = arena.take(slots),
                  .h = arena.take_activations(problem, problem.intermediate)};
    Arena overlay = arena;
    layout.down = overlay.take_rows(slots, problem.x.columns, DType::kBF16);
    layout.x = arena.take_activations(problem, problem.x.columns);
    if (!layout.h.format.has_scales() || !fuses_gating(gated_gemm(problem, layout, nullptr), context)) {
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
    const Layout layout = lay_out(problem, context);
    Workspace allocation(problem.call, "scratch", layout.bytes, problem.device, context);
    std::byte* workspace = allocation.data();
    const int hidden = problem.x.columns;

    Routing routing = problem.routing;
    routing.ends = static_cast<int*>(layout.ends.in(workspace).data);
    routing.places = static_cast<int*>(layout.places.in(workspace).data);
    routing.slot_rows = static_cast<int*>(layout.slot_rows.in(workspace).data);
    routing.row_weights = static_cast<float*>(layout.row_weights.in(workspace).data);
    const Operand x = layout.x.in(workspace);
    const Activations rows{view_of(x.values), view_of(x.scales), hidden, problem.x.block, problem.x.ue8m0};
    run_step(problem.call, problem.device, Gather{.routing = routing, .tokens = problem.x, .rows = rows}, context);

    if (const GemmProblem gated = gated_gemm(problem, layout, workspace); layout.gate_up.offset < 0) {
        run(gated, context);
    } else {
        run_unfused(gated, layout, workspace, context);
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
                                  .columns = hidden};
    run_step(problem.call, problem.device, combination, context);
}

}  // namespace gemmsmith::dispatch
