#include "dispatch/linear.h"

#include <utility>

#include "core/view_of.h"
#include "dispatch/arena.h"
#include "dispatch/operations.h"
#include "dispatch/run.h"
#include "dispatch/workspace.h"
#include "launch/request.h"

namespace gemmsmith::dispatch {
namespace {

// The quantiser has the same bits as the activation kernel, and less latency, but knows only this gate.
bool is_swiglu_of_quantizer(const Prologue& prologue, const GateFunction& gate, int columns) {
    return gate.kind == GateKind::kSwiglu && gate.alpha == 1 && gate.beta == 0 && !prologue.alternates &&
           columns % kLaneColumns == 0;
}

}  // namespace

void run_linear(const GemmProblem& problem, bool overwrites_source, const CallContext& context) {
    const launch::PinnedSettings pinned;
    if (!overwrites_source && problem.a.format == kFp8Rows && fuses(problem, context)) {
        run(problem, context);
        return;
    }
    Arena arena;
    const OperandBuffer a = arena.take_quantised(problem.m, problem.k, problem.a.format);
    Workspace workspace(problem.call, "x in FP8", arena.bytes, problem.device, context);
    run_prologue_apart(problem, a.in(workspace.data()), context);
}

void run_prologue_apart(GemmProblem problem, const Operand& a, const CallContext& context) {
    const Prologue prologue = std::exchange(problem.prologue, std::nullopt).value();
    const auto rows = static_cast<int>(problem.m);
    const auto columns = static_cast<int>(problem.k);
    const std::optional<GateFunction>& gate = prologue.gate;
    const int block = a.format.block_k;
    const bool ue8m0 = prologue.ue8m0 || a.format.has_mx_blocks();
    if (gate && (block != kScaleBlock || !is_swiglu_of_quantizer(prologue, *gate, columns))) {
        const GatingStep step{.source = view_of(prologue.source),
                              .h = {view_of(a.values), view_of(a.scales), columns, block, ue8m0},
                              .most_rows = rows,
                              .function = *gate,
                              .interleaved_run = prologue.alternates ? 1 : 0};
        run_step(problem.call, problem.device, step, context);
    } else {
        const Quantization step{.config = {.type = prologue.source.dtype,
                                           .plain = ScaleSpan::kAlongRow,
                                           .block = block,
                                           .swiglu = gate.has_value()},
                                .source = view_of(prologue.source),
                                .plain = {view_of(a.values), view_of(a.scales)},
                                .rows = rows,
                                .columns = columns,
                                .swiglu_limit = gate ? gate->clamp : 0,
                                .ue8m0 = ue8m0,
                                .packs_scales = a.format.has_packed_scales(),
                                .pdl_trigger_early = true};
        run_step(problem.call, problem.device, step, context);
    }
    // The small kernel triggers PDL before its own wait, since it is shorter than the GEMM's launch. That saves about
    // 1.5 us on an H200. Loading constant weights early would delay it, by up to 0.8 us, so they are only prefetched.
    problem.constant_weights = false;
    problem.a = a;
    run(problem, context);
}

}  // namespace gemmsmith::dispatch
