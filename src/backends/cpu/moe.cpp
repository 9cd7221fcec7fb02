// The steps of an MoE layer around its two GEMMs.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "backends/cpu/float_formats.h"
#include "backends/cpu/one_lane.h"
#include "backends/cpu/operations.h"
#include "kernels/common/ue8m0.h"

namespace gemmsmith::cpu {
namespace {

template <typename T>
T read(const u8* from) {
    T value;
    std::memcpy(&value, from, sizeof(T));
    return value;
}

template <typename T>
void write(u8* to, T value) {
    std::memcpy(to, &value, sizeof(T));
}

i64 integer_at(const TypedView& matrix, i64 row, i64 column) {
    const u8* from = matrix.at(row, column);
    return matrix.type == DType::kInt64 ? read<i64>(from) : read<int>(from);
}

float float_at(const TypedView& matrix, i64 row, i64 column) {
    const u8* from = matrix.at(row, column);
    if (matrix.type == DType::kFP32) {
        return read<float>(from);
    }
    return matrix.type == DType::kBF16 ? from_bf16(read<u16>(from)) : from_fp16(read<u16>(from));
}

void store_floats(std::span<const float> values, const TypedView& target, int row) {
    for (int column = 0; column < std::ssize(values); ++column) {
        if (target.type == DType::kFP32) {
            write(target.at(row, column), values[column]);
        } else {
            write(target.at(row, column), to_bf16(values[column]));
        }
    }
}

void store_scale(u32 bits, const Activations& target, int row, int block) {
    if (target.scales.type == DType::kInt32) {
        *target.scale_byte(row, block) = static_cast<u8>(bits >> 23);
    } else {
        write(target.scales.at(row, block), bits);
    }
}

void store_activations(std::span<const float> values, const Activations& target, int row) {
    if (!target.is_quantised()) {
        store_floats(values, target.values, row);
        return;
    }
    for (int first = 0; first < target.columns; first += target.block) {
        const float scale = quantize_block(&values[first], 1, std::min(target.block, target.columns - first),
                                           target.values.at(row, first), target.values, target.ue8m0);
        store_scale(std::bit_cast<u32>(scale), target, row, first / target.block);
    }
}

void copy_quantised(const Activations& source, int source_row, const Activations& target, int row) {
    for (int column = 0; column < source.columns; ++column) {
        *target.values.at(row, column) = *source.values.at(source_row, column);
    }
    const bool packed = source.scales.type == DType::kInt32;
    for (int block = 0; block < ceil_div(source.columns, source.block); ++block) {
        const u32 word = read<u32>(source.scales.at(source_row, packed ? block / kScalesPerWord : block));
        store_scale(packed ? unpacked_scale(word, block % kScalesPerWord) : word, target, row, block);
    }
}

int expert_of(const Routing& routing, int slot) {
    const i64 number = integer_at(routing.indices, slot / routing.top_k, slot % routing.top_k);
    if (!routing.is_known(number)) {
        return -1;
    }
    const i64 expert = routing.expert_map.data == nullptr ? number : integer_at(routing.expert_map, 0, number);
    return routing.is_local(expert) ? static_cast<int>(expert) : -1;
}

void route(const Routing& routing) {
    std::vector<int> counts(routing.experts);
    for (int slot = 0; slot < routing.slots(); ++slot) {
        if (const int expert = expert_of(routing, slot); expert >= 0) {
            routing.places[slot] = counts[expert]++;
        }
    }
    std::inclusive_scan(counts.begin(), counts.end(), routing.ends);
    for (int expert = 0; expert < routing.experts && routing.counts.data != nullptr; ++expert) {
        u8* total = routing.counts.at(0, expert);
        write(total, read<u32>(total) + counts[expert]);
    }
}

}  // namespace

void run(const Gather& step) {
    const auto& [routing, tokens, rows] = step;
    route(routing);
    std::vector<float> values(tokens.columns);
    for (int slot = 0; slot < routing.slots(); ++slot) {
        const int token = slot / routing.top_k;
        const int expert = expert_of(routing, slot);
        if (expert < 0) {
            routing.slot_rows[slot] = -1;
            continue;
        }
        const int row = (expert == 0 ? 0 : routing.ends[expert - 1]) + routing.places[slot];
        routing.slot_rows[slot] = row;
        routing.row_weights[row] = float_at(routing.weights, token, slot % routing.top_k);
        if (tokens.is_quantised()) {
            copy_quantised(tokens, token, rows, row);
            continue;
        }
        for (int column = 0; column < tokens.columns; ++column) {
            values[column] = float_at(tokens.values, token, column);
        }
        store_activations(values, rows, row);
    }
}

void run(const ScaleSpreading& step) {
    for (int line = 0; line < step.lines(); ++line) {
        for (int row = 0; row < step.rows; ++row) {
            step.target[i64{line} * step.rows + row] = read<u32>(step.source_line(line) + step.source_offset(row));
        }
    }
}

void run(const GatingStep& step) {
    const bool has_bias = step.bias.data != nullptr;
    std::vector<float> values(step.h.columns);
    for (int row = 0; row < step.rows<OneLane>(); ++row) {
        const int expert = has_bias ? step.routed.expert_of<OneLane>(row) : 0;
        const float weight = step.routed.weights != nullptr ? step.routed.weights[row] : 1;
        const auto input = [&](int column) {
            return float_at(step.source, row, column) + (has_bias ? float_at(step.bias, expert, column) : -0.0F);
        };
        with_gate_function(step.function, [&](const auto& apply) {
            for (int column = 0; column < step.h.columns; ++column) {
                const int gate = step.gate_column(column);
                values[column] =
                    apply(input(gate), step.function.has_up() ? input(gate + step.up_offset()) : 0) * weight;
            }
        });
        store_activations(values, step.h, row);
    }
}

void run(const Combination& step) {
    const bool has_bias = step.bias.data != nullptr;
    std::vector<float> sums(step.columns);
    for (int token = 0; token < step.tokens; ++token) {
        std::ranges::fill(sums, 0.0F);
        for (int choice = 0; choice < step.top_k; ++choice) {
            const auto row = static_cast<int>(integer_at(step.slot_rows, token, choice));
            if (row < 0 || row >= step.rows) {
                continue;
            }
            const int expert = has_bias ? step.routed.expert_of<OneLane>(row) : 0;
            for (int column = 0; column < step.columns; ++column) {
                const float value = float_at(step.source, row, column);
                sums[column] +=
                    has_bias ? std::fma(step.routed.weights[row], float_at(step.bias, expert, column), value) : value;
            }
        }
        store_floats(sums, step.target, token);
    }
}

}  // namespace gemmsmith::cpu
