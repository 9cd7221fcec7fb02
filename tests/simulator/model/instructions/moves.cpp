// Moves, selections, comparisons and conversions, which take integers and floats alike.
#include <algorithm>
#include <cmath>

#include "decoder.h"

namespace simulator {
namespace {

Action move_bits(Decoder& decoder) {
    const int bits = decoder.take_type().bits;
    const std::vector<Register>& targets = decoder[0].items;
    const std::vector<Register>& sources = decoder[1].items;
    if (targets.size() == 1 && sources.size() == 1) {
        return decoder.each_lane([offset = decoder[1].offset](u64 a) { return a + offset; });
    }
    return [&targets, &sources, bits](Warp& warp) {
        for (const int lane : LanesOf{warp.active}) {
            u64 whole = 0;
            for (std::size_t i = 0; i < sources.size(); ++i) {
                whole |= low_bits(warp[sources[i]][lane], bits / sources.size()) << (i * bits / sources.size());
            }
            for (std::size_t i = 0; i < targets.size(); ++i) {
                warp.write(targets[i], lane, whole >> (i * bits / targets.size()));
            }
        }
    };
}

double flushed(double value, bool flushes) {
    return flushes && std::fabs(value) < 0x1p-126 ? std::copysign(0.0, value) : value;
}

// `setp`, or `set`, which gives a number.
Action compare(Decoder& decoder) {
    // Which of less, equal, greater and unordered make each comparison true, from the lowest bit up.
    constexpr std::array<u32, 18> kOutcomes = {2, 5, 1, 3, 4, 6, 1, 3, 4, 6, 10, 13, 9, 11, 12, 14, 7, 8};
    const int comparison = decoder.take_one_of({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs", "equ",
                                                "neu", "ltu", "leu", "gtu", "geu", "num", "nan"});
    const Reduction logic = decoder.take_reduction().value_or(Reduction::kOr);
    const bool flushes = decoder.take("ftz");
    const Type result = decoder.name() == "set" ? decoder.take_type() : Type{};
    const Type type = decoder.take_type();
    require_known(comparison >= 0 && type.count == 1 && decoder[0].items.size() == 1);
    const u32 outcomes = kOutcomes.at(comparison);
    const u64 truth = result.kind == Type::kFloat ? result.encode(1) : ~u64{0};
    if (type.kind != Type::kFloat && decoder.size() == 3) {
        return decoder.each_lane([=](u64 a, u64 b) {
            return (outcomes & (type.is_less(a, b) ? 1 : (type.is_less(b, a) ? 4 : 2))) != 0 ? truth : 0;
        });
    }
    const u64 negation = decoder.size() > 3 && decoder[3].negated ? 1 : 0;
    return decoder.each_lane([=](u64 a, u64 b, u64 c) {
        int outcome = type.is_less(a, b) ? 0 : (type.is_less(b, a) ? 2 : 1);
        if (type.kind == Type::kFloat) {
            const double left = flushed(type.decode(a), flushes);
            const double right = flushed(type.decode(b), flushes);
            outcome = left < right ? 0 : (left == right ? 1 : (left > right ? 2 : 3));
        }
        return (reduce(logic, {}, outcomes >> outcome, c ^ negation) & 1) != 0 ? truth : 0;
    });
}

// The nearest integer of the type. NaN gives 0.
u64 clamped(long double value, const Type& type) {
    const long double size = std::ldexp(1.0L, type.bits - (type.kind == Type::kSigned ? 1 : 0));
    value = std::isnan(value) ? 0 : std::clamp(value, type.kind == Type::kSigned ? -size : 0, size - 1);
    return value < 0 ? static_cast<u64>(static_cast<i64>(value)) : static_cast<u64>(value);
}

long double integer_value(u64 bits, const Type& type) {
    const u64 value = type.extend(bits);
    return type.kind == Type::kSigned ? static_cast<long double>(static_cast<i64>(value)) : value;
}

Action convert(Decoder& decoder) {
    const int integral = decoder.take_one_of({"rni", "rzi", "rmi", "rpi"});
    const Rounding rounding = decoder.take_rounding().value_or(Rounding::kNearest);
    const bool flushes = decoder.take("ftz");
    const bool saturates = decoder.take("sat");
    const bool stays_finite = decoder.take("satfinite");
    const bool relu = decoder.take("relu");
    const Type to = decoder.take_type();
    const Type from = decoder.take_type();
    if (to.kind != Type::kFloat && from.kind != Type::kFloat) {
        return decoder.each_lane(
            [=](u64 a) { return saturates ? clamped(integer_value(a, from), to) : to.extend(from.extend(a)); });
    }
    const auto element = [=](u64 bits) {
        double value = from.kind == Type::kFloat ? flushed(from.decode(bits), flushes && from.format == &kF32)
                                                 : static_cast<double>(integer_value(bits, from));
        value = integral < 0 ? value : round_to_integer(value, static_cast<Rounding>(integral));
        if (to.kind != Type::kFloat) {
            return clamped(value, to);
        }
        value = (saturates && !(value > 0)) || (relu && value <= 0) ? 0 : (saturates ? std::min(value, 1.0) : value);
        return to.encode(flushed(value, flushes && to.format == &kF32), rounding, stays_finite);
    };
    if (to.count == 1) {
        return decoder.each_lane(element);
    }
    // Of two sources, the first goes to the upper half.
    return decoder.each_lane([=](u64 a, u64 b) {
        return from.count == 2 ? element(a >> from.bits) << to.bits | element(a) : element(a) << to.bits | element(b);
    });
}

Action convert_address(Decoder& decoder) {
    const bool from_generic = decoder.take("to");
    const u64 window = window_of(decoder.take_space());
    require_known(decoder.take_type().bits == 64);
    const i64 offset = decoder[1].offset;
    return decoder.each_lane([=](u64 a) { return offset + (from_generic ? a - window : a + window); });
}

}  // namespace

Action decode_move(Decoder& decoder) {
    const std::string_view name = decoder.name();
    if (name == "mov") {
        return move_bits(decoder);
    }
    if (name == "setp" || name == "set") {
        return compare(decoder);
    }
    if (name == "cvt") {
        return convert(decoder);
    }
    if (name == "cvta") {
        return convert_address(decoder);
    }
    if (name == "selp") {
        decoder.take_type();
        const u64 negation = decoder[3].negated ? 1 : 0;
        return decoder.each_lane([=](u64 a, u64 b, u64 c) { return ((c ^ negation) & 1) != 0 ? a : b; });
    }
    if (name == "mapa") {
        decoder.take_space();
        decoder.take_type();
        return decoder.each_lane([offset = decoder[1].offset](u64 a, u64 rank) {
            return ((a + offset) & ~(u64{0xff} << kRankShift)) | low_bits(rank, 8) << kRankShift;
        });
    }
    if (name == "createpolicy") {
        decoder.take("fractional");
        decoder.take_cache_hints();
        decoder.take_type();
        return do_nothing;
    }
    return {};
}

}  // namespace simulator
