#include "backends/cpu/matrix_io.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "backends/cpu/float_formats.h"
#include "kernels/common/prepacked.h"

namespace gemmsmith::cpu {
namespace {

constexpr std::array<float, 256> tabulate(float (*decode)(std::uint8_t)) {
    std::array<float, 256> table{};
    for (std::size_t code = 0; code < table.size(); ++code) {
        table[code] = decode(static_cast<std::uint8_t>(code));
    }
    return table;
}

constexpr auto kE4M3Values = tabulate(from_e4m3);
constexpr auto kE5M2Values = tabulate(from_e5m2);
constexpr auto kE2M1Values = tabulate(from_e2m1);

float nearest_tf32(float value) {
    constexpr std::uint32_t kDroppedBits = 13;
    const std::uint32_t rounded = shift_rounding(std::bit_cast<std::uint32_t>(value), kDroppedBits) << kDroppedBits;
    return std::isnan(value) ? value : std::bit_cast<float>(rounded);
}

template <typename Code, typename Decode>
void load_as(const Matrix& matrix, const Region& region, float* out, std::int64_t row_step, std::int64_t column_step,
             Decode decode) {
    const Code* corner =
        static_cast<const Code*>(matrix.data) + region.row * matrix.row_stride + region.column * matrix.column_stride;
    for (int row = 0; row < region.rows; ++row) {
        const Code* codes = corner + row * matrix.row_stride;
        float* values = out + row * row_step;
#pragma GCC unroll 8
        for (int column = 0; column < region.columns; ++column) {
            values[column * column_step] = decode(codes[column * matrix.column_stride]);
        }
    }
}

// A byte holds two neighbours along K, or two neighbouring rows. The first is in its low half.
void load_fp4(const Operand& operand, const Region& region, float* out, std::int64_t row_step,
              std::int64_t column_step) {
    const auto* bytes = static_cast<const std::uint8_t*>(operand.values.data);
    const std::int64_t line_stride = operand.pairs_rows ? operand.values.column_stride : operand.values.row_stride;
    for (int row = 0; row < region.rows; ++row) {
        for (int column = 0; column < region.columns; ++column) {
            const std::int64_t line = operand.pairs_rows ? region.column + column : region.row + row;
            const std::int64_t index = operand.pairs_rows ? region.row + row : region.column + column;
            out[row * row_step + column * column_step] =
                kE2M1Values[bytes[line * line_stride + index / 2] >> index % 2 * 4];
        }
    }
}

void load_prepacked(const Operand& operand, const Region& region, float* out, std::int64_t row_step,
                    std::int64_t column_step) {
    const Matrix& values = operand.values;
    for (int i = 0; i < region.rows; ++i) {
        const int row = static_cast<int>(region.row) + i;
        const auto* slab = static_cast<const u8*>(shifted(values, 0, row - row % prepacked::kSlabRows, 0).data);
        for (int j = 0; j < region.columns; ++j) {
            const int k = static_cast<int>(region.column) + j;
            u32 word = 0;
            std::memcpy(&word, slab + prepacked::word_offset(row, k), sizeof(word));
            out[i * row_step + j * column_step] = kE2M1Values[prepacked::code_in(word, k)];
        }
    }
}

float prepacked_scale(const Matrix& scales, int row, int k) {
    using namespace prepacked;
    const auto* header = static_cast<const u8*>(shifted(scales, 0, row / kSlabRows, record_offset(row)).data);
    const u8 difference = header[(1 + k / kScaleBlock) * kRecordBytes + k % kScaleBlock / kMxScaleBlock];
    return std::bit_cast<float>(unpacked_scale(header[0] + difference, 0));
}

}  // namespace

void load(const Matrix& matrix, const Region& region, float* out, int row_step, int column_step) {
    if (is_fp8(matrix.dtype)) {
        const auto& table = matrix.dtype == DType::kE4M3 ? kE4M3Values : kE5M2Values;
        load_as<u8>(matrix, region, out, row_step, column_step, [&table](u8 code) { return table[code]; });
    } else if (matrix.dtype == DType::kBF16) {
        load_as<u16>(matrix, region, out, row_step, column_step, [](u16 code) { return from_bf16(code); });
    } else if (matrix.dtype == DType::kFP16) {
        load_as<u16>(matrix, region, out, row_step, column_step, [](u16 code) { return from_fp16(code); });
    } else {
        load_as<float>(matrix, region, out, row_step, column_step, [](float value) { return value; });
    }
}

void load_values(const Operand& operand, const Region& region, float* out, int row_step, int column_step) {
    if (operand.format.is_fp4()) {
        (operand.format.is_prepacked() ? load_prepacked : load_fp4)(operand, region, out, row_step, column_step);
    } else if (operand.format.element == DType::kFP32) {
        load_as<float>(operand.values, region, out, row_step, column_step, [](float x) { return nearest_tf32(x); });
    } else {
        load(operand.values, region, out, row_step, column_step);
    }
}

float scale_of(const Operand& operand, int row, int k) {
    const OperandFormat& format = operand.format;
    if (!format.has_scales()) {
        return 1;
    }
    if (format.is_prepacked()) {
        return prepacked_scale(operand.scales, row, k);
    }
    const int scale_row = format.has_shuffled_scales() ? shuffled_row(row) : format.scale_row(row);
    const int block = format.scale_column(k);
    const int blocks = blocks_per_element(operand.scales);
    u32 bits = 0;
    std::memcpy(&bits, shifted(operand.scales, 0, scale_row, block / blocks).data, bytes_of(operand.scales.dtype));
    return std::bit_cast<float>(format.scale == ScaleType::kUE8M0 ? unpacked_scale(bits, block % blocks) : bits);
}

void store_row(const float* values, int count, const Matrix& matrix, std::int64_t row, std::int64_t column) {
    const std::int64_t offset = row * matrix.row_stride + column;
    if (matrix.dtype == DType::kBF16) {
        std::transform(values, values + count, static_cast<std::uint16_t*>(matrix.data) + offset,
                       [](float value) { return to_bf16(value); });
    } else if (matrix.dtype == DType::kFP16) {
        std::transform(values, values + count, static_cast<std::uint16_t*>(matrix.data) + offset,
                       [](float value) { return to_fp16(value); });
    } else {
        std::copy_n(values, count, static_cast<float*>(matrix.data) + offset);
    }
}

}  // namespace gemmsmith::cpu
