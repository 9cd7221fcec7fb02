#include "dispatch/verify/host_prologue.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/operations.h"
#include "core/view_of.h"
#include "kernels/common/quantizing.h"

namespace gemmsmith::dispatch {
namespace {

int source_rows(const GemmProblem& problem) {
    const auto m = static_cast<int>(problem.m);
    if (problem.groups.slots == nullptr) {
        return m;
    }
    const int top_k = problem.groups.slots->top_k;
    return problem.groups.kind == Grouping::kSlots ? m / top_k : m * top_k;
}

i64 read_integer(const TypedView& matrix, i64 row, i64 column, const Reader& reader) {
    if (matrix.type == DType::kInt64) {
        i64 value = 0;
        reader.read(&value, matrix.at(row, column), sizeof(value));
        return value;
    }
    int value = 0;
    reader.read(&value, matrix.at(row, column), sizeof(value));
    return value;
}

std::vector<int> experts_of(const Slots& slots, int count, i64 experts, const Reader& reader) {
    std::vector<int> found;
    for (int slot = 0; slot < count; ++slot) {
        i64 number = read_integer(slots.indices, slot / slots.top_k, slot % slots.top_k, reader);
        number = number >= 0 && number < slots.numbers ? number : -1;
        if (number >= 0 && slots.expert_map.data != nullptr) {
            number = read_integer(slots.expert_map, 0, number, reader);
        }
        found.push_back(number >= 0 && number < experts ? static_cast<int>(number) : -1);
    }
    return found;
}

std::vector<float> weights_of(const Slots& slots, int tokens, const Reader& reader) {
    HostMatrix copy = HostMatrix::copy(matrix_of(slots.weights), tokens, slots.top_k, reader);
    std::vector<float> weights;
    for (int token = 0; token < tokens; ++token) {
        std::ranges::copy(copy.row(token, slots.top_k), std::back_inserter(weights));
    }
    return weights;
}

}  // namespace

HostPrologue::HostPrologue(const GemmProblem& problem, const Prologue& prologue, const Reader& reader)
    : values_(DType::kE4M3, source_rows(problem), problem.k, 2),
      scales_(DType::kFP32, source_rows(problem), ceil_div(problem.k, kScaleBlock)) {
    const int rows = source_rows(problem);
    const auto columns = static_cast<int>(problem.k);
    const Slots* slots = problem.groups.slots;
    const bool sums = problem.groups.kind == Grouping::kSummedSlots;
    if (slots != nullptr) {
        experts_ = experts_of(*slots, sums ? rows : static_cast<int>(problem.m), problem.groups.count, reader);
    }
    const int inputs = prologue.gate ? prologue.gate->inputs() : 1;
    HostMatrix source = HostMatrix::copy(prologue.source, rows, problem.k * inputs, reader);
    const TypedView codes = view_of(values_.view());
    const TypedView scales = view_of(scales_.view());
    if (!prologue.gate) {
        cpu::run(Quantization{.config = {.type = prologue.source.dtype, .plain = ScaleSpan::kAlongRow},
                              .source = view_of(source.view()),
                              .plain = {codes, scales},
                              .rows = rows,
                              .columns = columns,
                              .ue8m0 = prologue.ue8m0});
        return;
    }
    const std::vector<float> weights =
        slots != nullptr ? weights_of(*slots, static_cast<int>(problem.m), reader) : std::vector<float>(rows, 1);
    cpu::run(GatingStep{.source = view_of(source.view()),
                        .h = {codes, scales, columns, kScaleBlock, prologue.ue8m0},
                        .routed = {.weights = weights.data()},
                        .most_rows = rows,
                        .function = *prologue.gate});
    mark_ties(*prologue.gate, source, weights, columns);
}

void HostPrologue::mark_ties(const GateFunction& gate, HostMatrix& source, std::span<const float> weights,
                             int columns) {
    constexpr float kMargin = 0x1p-16F;  // well above the error of the GPU's exponential and reciprocal
    const MatrixView steps = view_of(shifted(values_.view(), 1, 0, 0));
    for (int row = 0; row < std::ssize(weights); ++row) {
        const std::vector<float> inputs = source.row(row, i64{columns} * gate.inputs());
        const std::vector<float> scales = scales_.row(row, ceil_div(columns, kScaleBlock));
        with_gate_function(gate, [&](const auto& apply) {
            for (int column = 0; column < columns; ++column) {
                const float h = apply(inputs[column], gate.has_up() ? inputs[columns + column] : 0) * weights[row];
                const float scaled = std::abs(h / scales[column / kScaleBlock]);
                if (round_to_e4m3(scaled * (1 - kMargin)) != round_to_e4m3(scaled * (1 + kMargin))) {
                    // Codes lie an eighth of a power of two apart, and subnormal ones 2^-9.
                    *steps.at(row, column) = round_to_e4m3(std::ldexp(1.0F, std::max(std::ilogb(scaled) - 3, -9)));
                }
            }
        });
    }
}

}  // namespace gemmsmith::dispatch
