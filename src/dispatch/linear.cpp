#include "dispatch/linear.h"

#include <utility>

#include "core/view_of.h"
#include "dispatch/arena.h"
#include "dispatch/operations.h"
#include "dispatch/run.h"
#include "dispatch/workspace.h"
#include "launch/request.h"

namespace gemmsmith::dispatch {

void run_linear(const GemmProblem& problem, bool overwrites_source, const CallContext& context) {
    const launch::PinnedSettings pinned;
    if (!overwrites_source && fuses(problem, context)) {
        run(problem, context);
        return;
    }
    Arena arena;
    const OperandBuffer a = arena.take_quantised(problem.m, problem.k);
    Workspace workspace(problem.call, "x in FP8", arena.bytes, problem.device, context);
    run_prologue_apart(problem, a.in(workspace.data()), context);
}

// Unless the weights are constant, the small kernel triggers PDL only after every earlier kernel has finished.
void run_prologue_apart(GemmProblem problem, const Operand& a, const CallContext& context) {
    const Prologue prologue = std::exchange(problem.prologue, std::nullopt).value();
    const bool triggers_early = std::exchange(problem.constant_weights, true);
    const auto rows = static_cast<int>(problem.m);
    const auto columns = static_cast<int>(problem.k);
    if (prologue.gate) {
        const GatingStep step{.source = view_of(prologue.source),
                              .h = {view_of(a.values), view_of(a.scales), columns, kScaleBlock, prologue.ue8m0},
                              .most_rows = rows,
                              .function = *prologue.gate,
                              .interleaved_run = prologue.alternates ? 1 : 0,
                              .pdl_trigger_early = triggers_early};
        run_step(problem.call, problem.device, step, context);
    } else {
        const Quantization step{.config = {.type = prologue.source.dtype, .plain = ScaleSpan::kAlongRow},
                                .source = view_of(prologue.source),
                                .plain = {view_of(a.values), view_of(a.scales)},
                                .rows = rows,
                                .columns = columns,
                                .ue8m0 = prologue.ue8m0,
                                .pdl_trigger_early = triggers_early};
        run_step(problem.call, problem.device, step, context);
    }
    problem.a = a;
    run(problem, context);
}

}  // namespace gemmsmith::dispatch
