#include "dispatch/moe.h"

#include <algorithm>
#include <optional>

#include "backends/cpu/moe.h"
#include "backends/generic/moe.h"
#include "backends/sm90/swiglu_gemm.h"
#include "dispatch/call_memory.h"
#include "dispatch/run.h"
#include "kernels/common/ue8m0.h"

namespace gemmsmith::ops {
namespace {

constexpr int kBufferAlignment = 256;
constexpr int kLineColumns = 128;  // rows that start on a line of the cache are read in fewer requests
constexpr int kFloatsPerSector = 8;

// Hands out buffers one after another. With no memory it only measures them.
class Arena {
public:
    explicit Arena(std::byte* memory) : memory_(memory) {}

    template <typename T>
    T* take(i64 count) {
        std::byte* buffer = memory_ == nullptr ? nullptr : memory_ + used_;
        used_ += round_up(count * static_cast<i64>(sizeof(T)), kBufferAlignment);
        return reinterpret_cast<T*>(buffer);
    }

    Matrix take_rows(i64 rows, i64 columns, DType type) {
        const i64 pitch = round_up(columns, columns < kLineColumns ? kLaneColumns : kLineColumns);
        return {
            .data = take<u8>(rows * pitch * bytes_of(type)), .dtype = type, .row_stride = pitch, .column_stride = 1};
    }

    Operand take_operand(i64 rows, i64 columns, bool quantised, int block) {
        if (!quantised) {
            return {.values = take_rows(rows, columns, DType::kBF16)};
        }
        const i64 pitch = round_up(rows, kFloatsPerSector);
        return {
            .values = take_rows(rows, columns, DType::kE4M3),
            .scales = {.data = take<float>(pitch * ceil_div(columns, block)), .row_stride = 1, .column_stride = pitch},
            .k_per_scale = block};
    }

    [[nodiscard]] i64 used() const { return used_; }

private:
    std::byte* memory_;
    i64 used_ = 0;
};

// The layer's steps, with their places in the scratch.
struct Steps {
    Gather gather;
    std::optional<ScaleSpreading> spreading;
    GemmProblem gate_up;
    Activation activation;
    GemmProblem down;
    Combination combination;
    i64 workspace_bytes = 0;
};

GemmProblem product_of(const MoeProblem& problem, const Operand& a, const Operand& b, i64 n, i64 k, const int* ends) {
    return {.call = problem.call,
            .device = problem.device,
            .m = problem.routing.slots(),
            .n = n,
            .k = k,
            .a = a,
            .b = b,
            .groups = {.kind = Grouping::kRowEnds,
                       .count = problem.routing.experts,
                       .layout = ends,
                       .expected_rows = problem.expected_rows}};
}

Activations activations_in(const Operand& operand, int columns, const Activations& like) {
    return {.values = view_of(operand.values),
            .scales = view_of(operand.scales),
            .columns = columns,
            .block = like.block,
            .ue8m0 = like.ue8m0};
}

// Makes the product read the spread scales.
ScaleSpreading spread_scales_of(GemmProblem& product, Arena& arena) {
    Operand& b = product.b;
    const int per_column = b.k_per_scale * (b.scales.dtype == DType::kInt32 ? kScalesPerWord : 1);
    ScaleSpreading spreading{.source = view_of(b.scales),
                             .expert_stride = b.scales.group_stride * bytes_of(b.scales.dtype),
                             .experts = static_cast<int>(product.groups.count),
                             .rows = static_cast<int>(product.n),
                             .columns = static_cast<int>(ceil_div(product.k, per_column))};
    spreading.target = arena.take<u32>(i64{spreading.experts} * spreading.columns * spreading.rows);
    b.scales = {.data = spreading.target,
                .dtype = b.scales.dtype,
                .row_stride = 1,
                .column_stride = product.n,
                .group_stride = product.n * spreading.columns};
    b.rows_per_scale = 1;
    return spreading;
}

void add_gate_and_up(Steps& steps, Arena& arena) {
    Activation& activation = steps.activation;
    Matrix& gate = steps.gate_up.d;
    gate = arena.take_rows(steps.gate_up.m, steps.gate_up.n, DType::kBF16);
    Matrix up = gate;
    if (gate.data != nullptr) {
        up.data =
            static_cast<u16*>(gate.data) + (activation.gating.interleaved ? kInterleavedRun : steps.gate_up.n / 2);
        activation.rows = steps.gather.routing.ends + steps.gather.routing.experts - 1;
    }
    activation.gate = view_of(gate);
    activation.up = view_of(up);
    activation.most_rows = static_cast<int>(steps.gate_up.m);
    if (activation.gating.interleaved && steps.gate_up.b.rows_per_scale > 1) {
        steps.spreading = spread_scales_of(steps.gate_up, arena);
    }
}

// A `fused` first product writes h itself.
Steps lay_out(const MoeProblem& problem, std::byte* memory, bool fused) {
    const Activations& x = problem.x;
    const int slots = problem.routing.slots();
    const int hidden = x.columns;
    const bool quantised = problem.w_gate_up.scales.data != nullptr;
    Arena arena(memory);
    Routing routing = problem.routing;
    routing.ends = arena.take<int>(routing.experts);
    routing.places = arena.take<int>(slots);
    routing.slot_rows = arena.take<int>(slots);
    routing.row_weights = arena.take<float>(slots);
    const Operand h = arena.take_operand(slots, problem.intermediate, quantised, x.block);

    // The second product's output lies over all that only the first one needs.
    Arena later = arena;
    const Operand rows = arena.take_operand(slots, hidden, quantised, x.block);
    Steps steps{
        .gather = {.routing = routing, .tokens = x, .rows = activations_in(rows, hidden, x)},
        .gate_up = product_of(problem, rows, problem.w_gate_up, i64{2} * problem.intermediate, hidden, routing.ends),
        .activation = {.gating = {.h = activations_in(h, problem.intermediate, x),
                                  .row_weights = routing.row_weights,
                                  .clamp = problem.clamp,
                                  .interleaved = problem.interleaved}},
        .down = product_of(problem, h, problem.w_down, hidden, problem.intermediate, routing.ends)};
    if (!fused) {
        add_gate_and_up(steps, arena);
    }
    // A GEMM may start only once the kernel before it has waited for its own predecessor. If the routing is done by
    // then, the GEMM finds its tiles and loads its first weights meanwhile.
    steps.gate_up.constant_weights = steps.gate_up.groups.constant_layout = !steps.spreading;
    steps.down.constant_weights = steps.down.groups.constant_layout = true;
    steps.down.d = later.take_rows(slots, hidden, DType::kBF16);
    steps.combination = {
        .source = view_of(steps.down.d),
        .slot_rows = view_of(
            {.data = routing.slot_rows, .dtype = DType::kInt32, .row_stride = routing.top_k, .column_stride = 1}),
        .target = problem.out,
        .tokens = routing.tokens,
        .top_k = routing.top_k,
        .rows = slots,
        .columns = hidden};
    steps.workspace_bytes = std::max(arena.used(), later.used());
    return steps;
}

template <typename Step>
void run_step(const char* call, Device device, const Step& step, const CallContext& context) {
    if (device.kind == Device::Kind::kCpu) {
        cpu::run_moe_step(step);
    } else {
        engine::run_moe_step(call, step, device.ordinal, context.stream);
    }
}

std::optional<plan::Plan> fused_plan_for(const MoeProblem& problem, void* stream) {
    if (problem.device.kind == Device::Kind::kCpu) {
        return std::nullopt;
    }
    GemmProblem product = lay_out(problem, nullptr, true).gate_up;
    product.d = Arena(nullptr).take_rows(product.m, product.n, DType::kBF16);
    return engine::swiglu_plan_for(product, problem.interleaved, stream);
}

void run_in(std::byte* memory, const MoeProblem& problem, const std::optional<plan::Plan>& fused,
            const CallContext& context) {
    const Steps steps = lay_out(problem, memory, fused.has_value());
    run_step(problem.call, problem.device, steps.gather, context);
    if (steps.spreading) {
        run_step(problem.call, problem.device, *steps.spreading, context);
    }
    if (fused) {
        engine::run_swiglu_gemm(*fused, steps.gate_up, steps.activation.gating, context.stream);
    } else {
        run(steps.gate_up, context);
        run_step(problem.call, problem.device, steps.activation, context);
    }
    run(steps.down, context);
    run_step(problem.call, problem.device, steps.combination, context);
}

}  // namespace

MatrixView view_of(const Matrix& matrix) {
    const int bytes = bytes_of(matrix.dtype);
    const bool aligned = reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 && matrix.row_stride * bytes % 16 == 0;
    return {.data = static_cast<u8*>(matrix.data),
            .row_stride = matrix.row_stride * bytes,
            .column_stride = matrix.column_stride * bytes,
            .type = matrix.dtype,
            .has_vectors = aligned && matrix.column_stride == 1};
}

void run(const MoeProblem& problem, const CallContext& context) {
    const std::optional<plan::Plan> fused = fused_plan_for(problem, context.stream);
    const i64 bytes = lay_out(problem, nullptr, fused.has_value()).workspace_bytes;
    CallMemory memory(problem.call, "scratch", bytes, problem.device, context);
    run_in(memory.data(), problem, fused, context);
}

void run(const char* call, Device device, const Combination& combination, const CallContext& context) {
    run_step(call, device, combination, context);
}

}  // namespace gemmsmith::ops
