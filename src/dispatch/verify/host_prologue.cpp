#include "dispatch/verify/host_prologue.h"

#include <algorithm>

#include "backends/cpu/operations.h"
#include "core/view_of.h"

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
    : values_(DType::kE4M3, source_rows(problem), problem.k),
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
}

}  // namespace gemmsmith::dispatch
