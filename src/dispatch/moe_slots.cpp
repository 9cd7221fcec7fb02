#include "dispatch/moe_slots.h"

#include "core/view_of.h"
#include "dispatch/arena.h"
#include "dispatch/run.h"
#include "dispatch/workspace.h"

namespace gemmsmith::dispatch {
namespace {

// Whether the two GEMMs describe all that the layer does.
bool needs_only_gemms(const MoeProblem& problem) {
    const LayerGate& gate = problem.gate;
    const bool has_bias = gate.gate_up_bias.data != nullptr || gate.down_bias.data != nullptr;
    return !has_bias && !gate.alternating_rows && !problem.interleaved && problem.routing.counts.data == nullptr &&
           problem.w_gate_up.format.has_scales() && !problem.x.is_quantised() && problem.x.block == kScaleBlock &&
           problem.out.column_stride == bytes_of(problem.out.type);
}

}  // namespace

bool run_slot_by_slot(const MoeProblem& problem, const CallContext& context) {
    if (!needs_only_gemms(problem)) {
        return false;
    }
    const Routing& routing = problem.routing;
    const Slots slots{routing.indices, routing.weights, routing.expert_map, routing.top_k, routing.numbers};
    const i64 n = problem.gate.first_width(problem.intermediate);
    Arena arena;
    const Buffer gate_up = arena.take_rows(routing.slots(), n, DType::kBF16);
    GemmProblem first{.call = problem.call,
                      .device = problem.device,
                      .m = routing.slots(),
                      .n = n,
                      .k = problem.x.columns,
                      .a = {.format = kFp8Rows},
                      .b = problem.w_gate_up,
                      .d = gate_up.matrix,
                      .prologue = Prologue{.source = matrix_of(problem.x.values), .ue8m0 = problem.x.ue8m0},
                      .groups = {.kind = Grouping::kSlots, .count = routing.experts, .slots = &slots}};
    // The first GEMM triggers PDL only after every earlier kernel has finished, which makes these two promises true.
    GemmProblem second{
        .call = problem.call,
        .device = problem.device,
        .m = routing.tokens,
        .n = problem.x.columns,
        .k = problem.intermediate,
        .a = {.format = kFp8Rows},
        .b = problem.w_down,
        .d = matrix_of(problem.out),
        .prologue = Prologue{.source = gate_up.matrix, .gate = problem.gate.function, .ue8m0 = problem.x.ue8m0},
        .constant_weights = true,
        .groups = {.kind = Grouping::kSummedSlots, .count = routing.experts, .constant_layout = true, .slots = &slots}};
    if (!fuses(first, context) || !fuses(second, context)) {
        return false;
    }
    Workspace workspace(problem.call, "scratch", arena.bytes, problem.device, context);
    first.d = second.prologue->source = gate_up.in(workspace.data());
    run(first, context);
    run(second, context);
    return true;
}

}  // namespace gemmsmith::dispatch
