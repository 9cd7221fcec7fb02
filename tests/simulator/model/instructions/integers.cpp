// Integer arithmetic and logic.
#include <algorithm>

#include "decoder.h"

namespace simulator {
namespace {

__int128_t widened(const Type& type, u64 value) {
    return type.kind == Type::kSigned ? __int128_t{static_cast<i64>(type.extend(value))} : type.extend(value);
}

Type scalar_type(Decoder& decoder) {
    const Type type = decoder.take_type();
    require_known(type.count == 1);
    return type;
}

// `mul` is `mad` without an addend.
Action multiply_integers(Decoder& decoder) {
    const int half = decoder.take_one_of({"lo", "wide", "hi"});
    const Type type = scalar_type(decoder);
    if (half < 2) {
        return decoder.each_lane([=](u64 a, u64 b, u64 c) { return type.extend(a) * type.extend(b) + c; });
    }
    return decoder.each_lane([=](u64 a, u64 b, u64 c) {
        return static_cast<u64>(static_cast<__uint128_t>(widened(type, a)) * widened(type, b) >> type.bits) + c;
    });
}

Action divide(Decoder& decoder) {
    return decoder.each_lane([type = scalar_type(decoder), remainder = decoder.name() == "rem"](u64 a, u64 b) {
        const __int128_t divisor = widened(type, b);
        return divisor == 0 ? ~u64{0}
                            : static_cast<u64>(remainder ? widened(type, a) % divisor : widened(type, a) / divisor);
    });
}

Action add_or_extreme(Decoder& decoder) {
    const Type type = decoder.take_type();
    const std::string_view name = decoder.name();
    if (name == "add" && type.count == 1) {
        return decoder.each_lane([](u64 a, u64 b) { return a + b; });
    }
    const Reduction reduction = name == "add" ? Reduction::kAdd : (name == "min" ? Reduction::kMin : Reduction::kMax);
    return decoder.each_lane([=, relu = decoder.take("relu")](u64 a, u64 b) {
        u64 result = 0;
        for (int shift = 0; shift < type.bits * type.count; shift += type.bits) {
            const u64 value = reduce(reduction, type, a >> shift, b >> shift);
            result |= relu && type.is_less(value, 0) ? 0 : low_bits(value, type.bits) << shift;
        }
        return result;
    });
}

u64 shift_right(const Type& type, u64 value, u32 count) {
    if (type.kind == Type::kSigned) {
        return static_cast<i64>(type.extend(value)) >> std::min(count, 63U);
    }
    return count > 63 ? 0 : type.extend(value) >> count;
}

Action funnel_shift(Decoder& decoder) {
    const bool left = decoder.take_one_of({"l", "r"}) == 0;
    const bool clamps = decoder.take_one_of({"clamp", "wrap"}) == 0;
    decoder.take_type();
    return decoder.each_lane([=](u64 low, u64 high, u64 c) {
        const u64 both = high << 32 | low_bits(low, 32);
        const u32 count = clamps ? std::min<u32>(c, 32) : c % 32;
        return left ? both << count >> 32 : both >> count;
    });
}

u64 permute_bytes(u64 low, u64 high, u64 selector) {
    const u64 both = high << 32 | low_bits(low, 32);
    u64 result = 0;
    for (int i = 0; i < 4; ++i) {
        const u64 byte = both >> (8 * (selector >> (4 * i) & 7)) & 0xff;
        result |= ((selector >> (4 * i) & 8) != 0 ? (byte >> 7) * 0xff : byte) << (8 * i);
    }
    return result;
}

u64 look_up_logic(u64 a, u64 b, u64 c, u64 table) {
    u64 result = 0;
    for (int row = 0; row < 8; ++row) {
        const u64 matches = ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
        result |= (table >> row & 1) != 0 ? matches : 0;
    }
    return result;
}

Action dot_product(Decoder& decoder) {
    const int terms = decoder.name() == "dp4a" ? 4 : 2;
    const int first = decoder.take_one_of({"lo", "hi"}) == 1 ? 2 : 0;
    const Type left{decoder.take_type().kind, 32 / terms};
    const Type right{decoder.take_type().kind, 8};
    return decoder.each_lane([=](u64 a, u64 b, u64 sum) {
        for (int i = 0; i < terms; ++i) {
            sum += left.extend(a >> (i * left.bits)) * right.extend(b >> (8 * (first + i)));
        }
        return sum;
    });
}

Action logic(Decoder& decoder) {
    const std::string_view name = decoder.name();
    const auto typeless = [&](auto function) {
        decoder.take_type();
        return decoder.each_lane(function);
    };
    if (name == "and") {
        return typeless([](u64 a, u64 b) { return a & b; });
    }
    if (name == "or") {
        return typeless([](u64 a, u64 b) { return a | b; });
    }
    if (name == "xor") {
        return typeless([](u64 a, u64 b) { return a ^ b; });
    }
    if (name == "not") {
        return typeless([](u64 a) { return ~a; });
    }
    if (name == "lop3") {
        return typeless(look_up_logic);
    }
    if (name == "prmt") {
        return typeless([](u64 a, u64 b, u64 c) { return permute_bytes(a, b, c); });
    }
    if (name == "shl") {
        return typeless([](u64 a, u64 b) { return static_cast<u32>(b) > 63 ? 0 : a << static_cast<u32>(b); });
    }
    if (name == "shr") {
        return decoder.each_lane([type = scalar_type(decoder)](u64 a, u64 b) { return shift_right(type, a, b); });
    }
    return name == "shf" ? funnel_shift(decoder) : Action();
}

Action bit_fields(Decoder& decoder) {
    const std::string_view name = decoder.name();
    if (name == "bfe") {
        return decoder.each_lane([type = scalar_type(decoder)](u64 a, u64 first, u64 length) {
            const Type field{type.kind, std::min(static_cast<int>(length & 0xff), 64)};
            return field.bits == 0 ? 0 : field.extend(shift_right(type, a, first & 0xff));
        });
    }
    if (name == "bfi") {
        decoder.take_type();
        return decoder.each_lane([](u64 a, u64 b, u64 first, u64 length) {
            const u64 mask = low_bits(~u64{0}, (first & 0xff) + (length & 0xff)) & ~low_bits(~u64{0}, first & 0xff);
            return (b & ~mask) | (a << first % 64 & mask);
        });
    }
    if (name == "popc") {
        return decoder.each_lane([type = scalar_type(decoder)](u64 a) { return std::popcount(type.extend(a)); });
    }
    if (name == "clz") {
        return decoder.each_lane(
            [type = scalar_type(decoder)](u64 a) { return type.bits - std::bit_width(type.extend(a)); });
    }
    if (name == "bfind") {
        return decoder.each_lane([gives_shift = decoder.take("shiftamt"), type = scalar_type(decoder)](u64 a) {
            const int highest = static_cast<int>(std::bit_width(type.extend(type.is_less(a, 0) ? ~a : a))) - 1;
            return gives_shift && highest >= 0 ? type.bits - 1 - highest : highest;
        });
    }
    if (name == "brev") {
        return decoder.each_lane([bits = scalar_type(decoder).bits](u64 a) {
            u64 result = 0;
            for (int i = 0; i < bits; ++i) {
                result = result << 1 | (a >> i & 1);
            }
            return result;
        });
    }
    return {};
}

}  // namespace

Action decode_integer(Decoder& decoder) {
    const std::string_view name = decoder.name();
    if (name == "add" || name == "min" || name == "max") {
        return add_or_extreme(decoder);
    }
    if (name == "sub") {
        scalar_type(decoder);
        return decoder.each_lane([](u64 a, u64 b) { return a - b; });
    }
    if (name == "neg" || name == "abs") {
        return decoder.each_lane([type = scalar_type(decoder), always = name == "neg"](u64 a) {
            return always || type.is_less(a, 0) ? 0 - a : a;
        });
    }
    if (name == "mul" || name == "mad") {
        return multiply_integers(decoder);
    }
    if (name == "div" || name == "rem") {
        return divide(decoder);
    }
    if (name == "dp2a" || name == "dp4a") {
        return dot_product(decoder);
    }
    Action action = logic(decoder);
    return action ? action : bit_fields(decoder);
}

}  // namespace simulator
