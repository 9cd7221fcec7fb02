// The casts of a GEMM's result.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "backends/cpu/float_formats.h"
#include "backends/cpu/one_lane.h"
#include "backends/cpu/operations.h"

namespace gemmsmith::cpu {
namespace {

// Calls visit(matrix, row, first column, count) for each `width` columns of each row that the GEMM wrote.
void visit_blocks(const CastRows& place, int width, const auto& visit) {
    for (int matrix = 0; matrix < place.matrices; ++matrix) {
        for (int row = 0; row < place.written_rows<OneLane>(matrix); ++row) {
            for (int column = 0; column < place.columns; column += width) {
                visit(matrix, row, column, std::min(width, place.columns - column));
            }
        }
    }
}

}  // namespace

void run(const Fp8Cast& step) {
    u32 clamped_count = 0;
    visit_blocks(step.place, step.block, [&](int matrix, int row, int column, int count) {
        std::array<u16, kScaleBlock> codes;
        std::memcpy(codes.data(), step.place.source.at(matrix, row, column), count * sizeof(u16));
        u32 magnitude = 0;  // magnitudes compare like their bits, and NaN is the largest
        for (int i = 0; i < count; ++i) {
            clamped_count += std::abs(from_bf16(codes[i])) > step.clamp ? 1 : 0;
            magnitude = std::max(magnitude, bits_of_float(std::abs(step.clamped(from_bf16(codes[i])))));
        }
        const float scale = step.scale_for(float_of_bits(magnitude));
        const float factor = 1 / scale;
        u8* to = step.place.target.at(matrix, row, column);
        for (int i = 0; i < count; ++i) {
            to[i] = static_cast<u8>(round_to_e4m3(step.clamped(from_bf16(codes[i])) * factor));
        }
        step.store_scale(matrix, row, column, scale);
    });
    if (step.clamped_count != nullptr) {
        *step.clamped_count = static_cast<int>(static_cast<u32>(*step.clamped_count) + clamped_count);
    }
}

void run(const StochasticRounding& step) {
    visit_blocks(step.place, StochasticRounding::kValues, [&](int matrix, int row, int column, int count) {
        std::array<u32, StochasticRounding::kValues> values{};
        std::memcpy(values.data(), step.place.source.at(matrix, row, column), count * sizeof(u32));
        StochasticRounding::round(values.data(), column);
        for (int i = 0; i < count; ++i) {
            const auto code = static_cast<u16>(values[i]);
            std::memcpy(step.place.target.at(matrix, row, column + i), &code, sizeof(code));
        }
    });
}

}  // namespace gemmsmith::cpu
