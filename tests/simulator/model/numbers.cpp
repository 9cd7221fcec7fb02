#include "numbers.h"

#include <algorithm>
#include <cmath>

namespace simulator {
namespace {

double power_of_two(int exponent) {
    return std::bit_cast<double>(static_cast<u64>(exponent + 1023) << 52);
}

int least_exponent(const FloatFormat& format) {
    return 2 - (1 << (format.exponent_bits - 1));
}

}  // namespace

float FloatFormat::decode(u64 code) const {
    const u32 magnitude = low_bits(code, bits() - 1);
    const int exponent = static_cast<int>(magnitude >> fraction_bits);
    const u32 significand = low_bits(magnitude, fraction_bits) | (exponent > 0 ? 1U << fraction_bits : 0);
    double value = significand * power_of_two(std::max(exponent - 1, 0) + least_exponent(*this) - fraction_bits);
    if (magnitude > largest) {
        value = has_infinity && magnitude == largest + 1 ? INFINITY : NAN;
    }
    return static_cast<float>(bit_field(code, bits() - 1, 1) != 0 ? -value : value);
}

u32 FloatFormat::encode(double value, Rounding rounding, bool saturates) const {
    if (std::isnan(value)) {
        return low_bits(~u64{0}, bits() - 1);
    }
    const bool negative = std::signbit(value);
    const u32 sign = negative ? 1U << (bits() - 1) : 0;
    const u32 overflow = sign | (largest + (has_infinity && !saturates ? 1 : 0));
    if (std::isinf(value)) {
        return overflow;
    }
    const int least = least_exponent(*this);
    const int exponent = std::max(static_cast<int>(bit_field(std::bit_cast<u64>(value), 52, 11)) - 1023, least);
    const double units = std::fabs(round_to_integer(value * power_of_two(fraction_bits - exponent), rounding));
    const u64 code = (static_cast<u64>(exponent - least) << fraction_bits) + static_cast<u64>(units);
    if (code <= largest) {
        return sign | static_cast<u32>(code);
    }
    const bool shrinks = rounding == Rounding::kToZero || rounding == (negative ? Rounding::kUp : Rounding::kDown);
    return shrinks ? sign | largest : overflow;
}

double Type::decode(u64 value) const {
    if (format == nullptr) {
        return std::bit_cast<double>(value);
    }
    return format == &kF32 ? as_float(value) : format->decode(format == &kTf32 ? value >> kTf32Shift : value);
}

u64 Type::encode(double value, Rounding rounding, bool saturates) const {
    if (format == nullptr) {
        return std::bit_cast<u64>(value);
    }
    return u64{format->encode(value, rounding, saturates)} << (format == &kTf32 ? kTf32Shift : 0);
}

std::optional<Type> type_named(std::string_view name) {
    constexpr std::array<std::pair<std::string_view, const FloatFormat*>, 8> kFloats = {{{"f64", nullptr},
                                                                                         {"f32", &kF32},
                                                                                         {"tf32", &kTf32},
                                                                                         {"f16", &kF16},
                                                                                         {"bf16", &kBf16},
                                                                                         {"e5m2", &kE5M2},
                                                                                         {"e4m3", &kE4M3},
                                                                                         {"e2m1", &kE2M1}}};
    if (name == "pred") {
        return Type{.bits = 1};
    }
    const int count = name.ends_with("x2") ? 2 : 1;
    name.remove_suffix(count == 2 ? 2 : 0);
    for (const auto& [spelling, format] : kFloats) {
        if (name == spelling) {
            const int bits = format == nullptr ? 64 : static_cast<int>(std::bit_ceil<u32>(format->bits()));
            return Type{Type::kFloat, bits, count, format};
        }
    }
    for (const int bits : {8, 16, 32, 64}) {
        if (name.find_first_of("bus") == 0 && name.substr(1) == std::to_string(bits)) {
            return Type{name[0] == 's' ? Type::kSigned : Type::kUnsigned, bits, count};
        }
    }
    return std::nullopt;
}

double round_to_integer(double value, Rounding rounding) {
    switch (rounding) {
        case Rounding::kNearest:
            return std::nearbyint(value);
        case Rounding::kToZero:
            return std::trunc(value);
        case Rounding::kDown:
            return std::floor(value);
        case Rounding::kUp:
            return std::ceil(value);
        default:
            return std::round(value);
    }
}

u64 reduce(Reduction reduction, const Type& type, u64 old, u64 operand) {
    if (type.kind == Type::kFloat && reduction <= Reduction::kMax) {
        u64 result = 0;
        for (int shift = 0; shift < type.bits * type.count; shift += type.bits) {
            const double left = type.decode(old >> shift);
            const double right = type.decode(operand >> shift);
            const double extreme = reduction == Reduction::kMin ? std::fmin(left, right) : std::fmax(left, right);
            result |= type.encode(reduction == Reduction::kAdd ? left + right : extreme) << shift;
        }
        return result;
    }
    switch (reduction) {
        case Reduction::kAdd:
            return old + operand;
        case Reduction::kMin:
            return type.is_less(operand, old) ? operand : old;
        case Reduction::kMax:
            return type.is_less(old, operand) ? operand : old;
        case Reduction::kAnd:
            return old & operand;
        case Reduction::kOr:
            return old | operand;
        case Reduction::kXor:
            return old ^ operand;
        case Reduction::kIncrement:
            return type.is_less(old, operand) ? old + 1 : 0;
        case Reduction::kDecrement:
            return type.extend(old) == 0 || type.is_less(operand, old) ? operand : old - 1;
        default:
            return operand;
    }
}

}  // namespace simulator
