// What mma.sync, wgmma and tcgen05.mma share: reading operands, and the product. Sums are rounded to nearest in FP32,
// whereas the tensor cores truncate theirs.
#pragma once

#include "decoder.h"

namespace simulator {

// An operand of one instruction, as floats.
struct Matrix {
    static constexpr int kMostRows = 256;
    static constexpr int kMostDepth = 64;

    int rows;
    int depth;                                                    // along K
    std::array<std::array<float, kMostRows>, kMostDepth> values;  // [k][row]

    Matrix(int row_count, int k) : rows(row_count), depth(k) {}
};

// Decodes one type's elements, from bytes that hold them densely.
class Elements {
public:
    explicit Elements(const Type& type);

    [[nodiscard]] int bits() const { return bits_; }
    [[nodiscard]] float at(const u8* bytes, int index) const;

private:
    int bits_;
    const float* table_ = nullptr;  // for at most 16 bits
};

// A shared-memory descriptor, with its fields in bytes.
struct Descriptor {
    Descriptor(u64 bits, u32 swizzle)
        : start(16 * bit_field(bits, 0, 14)),
          leading_offset(16 * bit_field(bits, 16, 14)),
          stride_offset(16 * bit_field(bits, 32, 14)),
          swizzle_bytes(swizzle) {
        require_known(bit_field(bits, 49, 4) == 0 || swizzle == 16);  // a base offset, which only a swizzle uses
    }

    // The address of 16 bytes of a K-major tile.
    [[nodiscard]] u32 chunk(int row, int index) const;

    u32 start;
    u32 leading_offset;
    u32 stride_offset;
    u32 swizzle_bytes;  // 16 for none
};

struct SharedOperand {
    Descriptor descriptor;
    Elements elements;
    bool is_mn_major = false;
};

// Reads `rows` of the operand from `first_row` on, into those of the matrix from `to_row` on. An operand is 32 bytes
// deep, so FP4 with a depth of 32 is padded.
void read_shared(Warp& warp, Cta& cta, const SharedOperand& operand, int first_row, int rows, Matrix& into, int to_row);

// Reads 16 rows from four registers, or 8 from two.
void read_fragments(const Warp& warp, const std::vector<Register>& fragments, const Elements& elements, Matrix& into);

// sums[column] += the product of a's `row` and b's row `column`.
void multiply_row(const Matrix& a, int row, const Matrix& b, float* sums);

// d = a * transpose(b) + c, for 16 rows in the registers' layout that mma.sync and wgmma share. `c` may be null.
void multiply_into_registers(Warp& warp, const Matrix& a, const Matrix& b, const std::vector<Register>* c,
                             const std::vector<Register>& d);

}  // namespace simulator
