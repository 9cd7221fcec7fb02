// The types that instructions name, and conversion to and from the floating-point ones.
#pragma once

#include <optional>
#include <string_view>

#include "base.h"

namespace simulator {

enum class Rounding { kNearest, kToZero, kDown, kUp, kNearestAway };

struct FloatFormat {
    int exponent_bits;
    int fraction_bits;
    u32 largest;  // the code of the largest finite value
    bool has_infinity;

    [[nodiscard]] constexpr int bits() const { return 1 + exponent_bits + fraction_bits; }
    [[nodiscard]] float decode(u64 code) const;
    // A value that is too large becomes infinity, unless it `saturates` or the format has none.
    [[nodiscard]] u32 encode(double value, Rounding rounding = Rounding::kNearest, bool saturates = false) const;
};

inline constexpr FloatFormat kF32{8, 23, 0x7f7fffff, true};
inline constexpr FloatFormat kTf32{8, 10, 0x3fbff, true};  // it fills a register from the top
inline constexpr FloatFormat kF16{5, 10, 0x7bff, true};
inline constexpr FloatFormat kBf16{8, 7, 0x7f7f, true};
inline constexpr FloatFormat kE5M2{5, 2, 0x7b, true};
inline constexpr FloatFormat kE4M3{4, 3, 0x7e, false};
inline constexpr FloatFormat kE2M1{2, 1, 0x7, false};

constexpr int kTf32Shift = 13;

inline float as_float(u64 bits) {
    return std::bit_cast<float>(static_cast<u32>(bits));
}

// The GPU's arithmetic gives only one NaN.
inline u32 bits_of(float value) {
    return value == value ? std::bit_cast<u32>(value) : 0x7fffffff;  // NOLINT(misc-redundant-expression)
}

struct Type {
    enum Kind { kUnsigned, kSigned, kFloat } kind = kUnsigned;  // bits and predicates are unsigned
    int bits = 32;                                              // of one element
    int count = 1;                                              // 2 for a type such as f16x2
    const FloatFormat* format = nullptr;                        // null for f64

    [[nodiscard]] int bytes() const { return bits * count / 8; }

    // An integer, extended to 64 bits.
    [[nodiscard]] u64 extend(u64 value) const {
        const int spare = 64 - bits;
        return kind == kSigned ? static_cast<u64>(static_cast<i64>(value << spare) >> spare) : value << spare >> spare;
    }

    [[nodiscard]] bool is_less(u64 left, u64 right) const {
        return kind == kSigned ? static_cast<i64>(extend(left)) < static_cast<i64>(extend(right))
                               : extend(left) < extend(right);
    }

    // The lowest element of a floating-point value.
    [[nodiscard]] double decode(u64 value) const;
    [[nodiscard]] u64 encode(double value, Rounding rounding = Rounding::kNearest, bool saturates = false) const;
};

std::optional<Type> type_named(std::string_view name);

double round_to_integer(double value, Rounding rounding);

// What atomics and reductions do.
enum class Reduction { kAdd, kMin, kMax, kAnd, kOr, kXor, kIncrement, kDecrement, kExchange };
u64 reduce(Reduction reduction, const Type& type, u64 old, u64 operand);

}  // namespace simulator
