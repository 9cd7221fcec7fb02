#include "matrices.h"

#include <cstring>

namespace simulator {
namespace {

// The address of 16 bytes along M or N, at one K.
u32 transposed_chunk(const Descriptor& descriptor, int index, int k) {
    const u32 span = descriptor.swizzle_bytes;
    const bool is_swizzled = span > kChunkBytes;
    const u32 to_next_box = is_swizzled ? descriptor.leading_offset : descriptor.stride_offset;
    const u32 to_next_eight = is_swizzled ? descriptor.stride_offset : descriptor.leading_offset;
    const u32 byte = index * kChunkBytes;
    return swizzled(descriptor.start + byte / span * to_next_box + byte % span + k / 8 * to_next_eight + k % 8 * span,
                    span);
}

}  // namespace

Elements::Elements(const Type& type) : bits_(type.bits) {
    static std::map<const FloatFormat*, std::vector<float>> tables;
    require_known(type.kind == Type::kFloat && (bits_ <= 16 || type.format == &kTf32));
    if (bits_ <= 16) {
        std::vector<float>& table = tables[type.format];
        while (table.size() < 1U << bits_) {
            table.push_back(type.format->decode(table.size()));
        }
        table_ = table.data();
    }
}

[[gnu::always_inline]] inline float Elements::at(const u8* bytes, int index) const {
    bytes += index * bits_ / 8;
    if (bits_ <= 8) {
        return table_[bits_ == 8 ? *bytes : bit_field(*bytes, index % 2 * 4, 4)];
    }
    if (bits_ == 16) {
        return table_[bytes[0] | bytes[1] << 8];
    }
    u32 word = 0;
    std::memcpy(&word, bytes, 4);
    return as_float(word >> kTf32Shift << kTf32Shift);
}

u32 Descriptor::chunk(int row, int index) const {
    const u32 along_k = swizzle_bytes == kChunkBytes ? leading_offset : kChunkBytes;
    return swizzled(start + row / 8 * stride_offset + row % 8 * swizzle_bytes + index * along_k, swizzle_bytes);
}

void read_shared(Warp& warp, Cta& cta, const SharedOperand& operand, int first_row, int rows, Matrix& into,
                 int to_row) {
    const Access access = warp.tensor_access(false, true);
    const auto bytes_at = [&](u32 address) {
        const Span span = locate_shared(cta, address, kChunkBytes);
        span.record(warp, access);
        return span.data;
    };
    const Elements elements = operand.elements;
    const int per_chunk = into.depth / 2;
    if (operand.is_mn_major) {
        require_known(rows % per_chunk == 0 && elements.bits() * per_chunk == 8 * kChunkBytes);
        for (int k = 0; k < into.depth; ++k) {
            for (int row = 0; row < rows; row += per_chunk) {
                const u8* bytes = bytes_at(transposed_chunk(operand.descriptor, (first_row + row) / per_chunk, k));
                for (int i = 0; i < per_chunk; ++i) {
                    into.values[k][to_row + row + i] = elements.at(bytes, i);
                }
            }
        }
        return;
    }
    for (int row = 0; row < rows; ++row) {
        for (int chunk = 0; chunk < 2; ++chunk) {
            const u8* bytes = bytes_at(operand.descriptor.chunk(first_row + row, chunk));
            for (int i = 0; i < per_chunk; ++i) {
                into.values[chunk * per_chunk + i][to_row + row] = elements.at(bytes, i);
            }
        }
    }
}

void read_fragments(const Warp& warp, const std::vector<Register>& fragments, const Elements& elements, Matrix& into) {
    const int per_word = 32 / elements.bits();
    const int row_blocks = into.rows / 8;
    require_known(std::ssize(fragments) * 4 * per_word == i64{row_blocks} * into.depth);
    for (int j = 0; j < std::ssize(fragments); ++j) {
        for (int lane = 0; lane < kLanes; ++lane) {
            const auto* bytes = reinterpret_cast<const u8*>(&warp[fragments[j]][lane]);
            for (int i = 0; i < per_word; ++i) {
                into.values[(j / row_blocks * 4 + lane % 4) * per_word + i][j % row_blocks * 8 + lane / 4] =
                    elements.at(bytes, i);
            }
        }
    }
}

void multiply_row(const Matrix& a, int row, const Matrix& b, float* sums) {
    constexpr int kStep = 8;  // which every N is a multiple of
    for (int first = 0; first < b.rows; first += kStep) {
        std::array<float, kStep> products{};
        for (int k = 0; k < a.depth; ++k) {
            for (int i = 0; i < kStep; ++i) {
                products[i] += a.values[k][row] * b.values[k][first + i];
            }
        }
        for (int i = 0; i < kStep; ++i) {
            sums[first + i] += products[i];
        }
    }
}

void multiply_into_registers(Warp& warp, const Matrix& a, const Matrix& b, const std::vector<Register>* c,
                             const std::vector<Register>& d) {
    require_known(std::ssize(d) == b.rows / 2);
    std::array<float, Matrix::kMostRows> sums;
    for (int row = 0; row < a.rows; ++row) {
        const auto index = [&](int column) { return column / 8 * 4 + row / 8 * 2 + column % 2; };
        const auto lane = [&](int column) { return row % 8 * 4 + column % 8 / 2; };
        for (int column = 0; column < b.rows; ++column) {
            sums[column] = c == nullptr ? 0 : as_float(warp[(*c)[index(column)]][lane(column)]);
        }
        multiply_row(a, row, b, sums.data());
        for (int column = 0; column < b.rows; ++column) {
            warp.write(d[index(column)], lane(column), bits_of(sums[column]));
        }
    }
}

}  // namespace simulator
