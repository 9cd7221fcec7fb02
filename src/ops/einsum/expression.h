// Reads an einsum string of two operands, such as "bhr,hdr->bhd".
#pragma once

#include <array>
#include <iosfwd>
#include <string_view>

#include "core/tensor.h"

namespace gemmsmith::ops {

// The letters that name one tensor's dimensions. No two are the same.
struct Term {
    std::array<char, Tensor::kMaxRank> letters{};
    int rank = 0;

    [[nodiscard]] std::string_view text() const { return {letters.data(), static_cast<std::size_t>(rank)}; }
    [[nodiscard]] bool has(char letter) const { return dimension_of(letter) >= 0; }

    // -1 for a letter that it lacks.
    [[nodiscard]] int dimension_of(char letter) const {
        int dimension = rank - 1;
        while (dimension >= 0 && letters[dimension] != letter) {
            --dimension;
        }
        return dimension;
    }
};

// Each letter is in at least two of the terms.
struct Expression {
    Term a;
    Term b;
    Term d;
};

// With quotes, and with its output even if that was implied.
std::ostream& operator<<(std::ostream& out, const Expression& expression);

// Skips white space. With no arrow, the output has the letters that appear once, in alphabetical order.
// Throws Error for anything that is not a batch of GEMMs.
Expression parse_expression(const char* call, std::string_view text);

}  // namespace gemmsmith::ops
