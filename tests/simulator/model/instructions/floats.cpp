// Floating-point arithmetic. An approximate instruction gives the correctly rounded result, and `mul` and `add` are
// never fused, though ptxas may fuse them.
#include <algorithm>
#include <cfenv>
#include <cmath>

#include "decoder.h"

namespace simulator {
namespace {

using Operation = double (*)(double, double, double);

// Unlike std::fmin, it puts -0 below 0.
double least(double a, double b, double /*unused*/) {
    return std::isnan(a) || b < a || (a == b && std::signbit(b)) ? b : a;
}

// A result in FP64 is rounded again to the instruction's type, which is harmless for all but an FP32 `fma`.
Operation operation_named(std::string_view name) {
    const std::initializer_list<std::pair<std::string_view, Operation>> operations = {
        {"add", [](double a, double b, double) { return a + b; }},
        {"sub", [](double a, double b, double) { return a - b; }},
        {"mul", [](double a, double b, double) { return a * b; }},
        {"div", [](double a, double b, double) { return a / b; }},
        {"fma", [](double a, double b, double c) { return std::fma(a, b, c); }},
        {"mad", [](double a, double b, double c) { return std::fma(a, b, c); }},
        {"min", least},
        {"max", [](double a, double b, double c) { return -least(-a, -b, c); }},
        {"neg", [](double a, double, double) { return -a; }},
        {"abs", [](double a, double, double) { return std::fabs(a); }},
        {"copysign", [](double a, double b, double) { return std::copysign(b, a); }},
        {"rcp", [](double a, double, double) { return 1 / a; }},
        {"sqrt", [](double a, double, double) { return std::sqrt(a); }},
        {"rsqrt", [](double a, double, double) { return 1 / std::sqrt(a); }},
        {"ex2", [](double a, double, double) { return std::exp2(a); }},
        {"lg2", [](double a, double, double) { return std::log2(a); }},
        {"sin", [](double a, double, double) { return std::sin(a); }},
        {"cos", [](double a, double, double) { return std::cos(a); }},
        {"tanh", [](double a, double, double) { return std::tanh(a); }}};
    for (const auto& [spelling, operation] : operations) {
        if (name == spelling) {
            return operation;
        }
    }
    return nullptr;
}

// The instructions of mainloops and epilogues, in a form that the compiler vectorises.
Action plain_f32(const Decoder& decoder) {
    if (decoder.name() == "add") {
        return decoder.each_lane([](u64 a, u64 b) { return bits_of(as_float(a) + as_float(b)); });
    }
    if (decoder.name() == "mul") {
        return decoder.each_lane([](u64 a, u64 b) { return bits_of(as_float(a) * as_float(b)); });
    }
    if (decoder.name() == "fma") {
        return decoder.each_lane(
            [](u64 a, u64 b, u64 c) { return bits_of(std::fma(as_float(a), as_float(b), as_float(c))); });
    }
    return {};
}

Action arithmetic(Decoder& decoder, Operation operation, Rounding rounding) {
    decoder.take_one_of({"approx", "full"});
    const bool flushes = decoder.take("ftz");
    const bool saturates = decoder.take("sat");
    const bool relu = decoder.take("relu");
    const bool keeps_nan = decoder.take("NaN");
    const Type type = decoder.take_type();
    const bool fuses = decoder.name() == "fma" || decoder.name() == "mad";
    require_known(decoder.size() <= (fuses ? 4 : 3));
    if (type.format == &kF32 && type.count == 1 && !flushes && !saturates) {
        if (Action action = plain_f32(decoder)) {
            return action;
        }
    }
    const double smallest = flushes && type.format != nullptr ? type.decode(1U << type.format->fraction_bits) : 0;
    const auto flushed = [=](double value) { return std::fabs(value) < smallest ? std::copysign(0.0, value) : value; };
    return decoder.each_lane([=](u64 first, u64 second, u64 third) {
        u64 result = 0;
        for (int shift = 0; shift < type.bits * type.count; shift += type.bits) {
            const double a = flushed(type.decode(first >> shift));
            const double b = flushed(type.decode(second >> shift));
            const double c = flushed(type.decode(third >> shift));
            double value = fuses && type.format == &kF32
                               ? std::fma(static_cast<float>(a), static_cast<float>(b), static_cast<float>(c))
                               : operation(a, b, c);
            value = keeps_nan && std::isunordered(a, b) ? NAN : flushed(value);
            value =
                (saturates && !(value > 0)) || (relu && value <= 0) ? 0 : (saturates ? std::min(value, 1.0) : value);
            result |= type.encode(value, rounding) << shift;
        }
        return result;
    });
}

Action test_class(Decoder& decoder) {
    const int kind = decoder.take_one_of({"finite", "infinite", "number", "notanumber"});
    const Type type = decoder.take_type();
    require_known(kind >= 0);
    return decoder.each_lane([=](u64 a) {
        const double value = type.decode(a);
        return std::array{std::isfinite(value), std::isinf(value), !std::isnan(value), std::isnan(value)}[kind];
    });
}

}  // namespace

Action decode_float(Decoder& decoder) {
    if (decoder.name() == "testp") {
        return test_class(decoder);
    }
    const Operation operation = operation_named(decoder.name());
    if (operation == nullptr || !decoder.has_float_type()) {
        return {};
    }
    const Rounding rounding = decoder.take_rounding().value_or(Rounding::kNearest);
    Action action = arithmetic(decoder, operation, rounding);
    if (rounding == Rounding::kNearest) {
        return action;
    }
    const int mode = std::array{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}.at(static_cast<int>(rounding));
    return [mode, action = std::move(action)](Warp& warp) {
        std::fesetround(mode);
        action(warp);
        std::fesetround(FE_TONEAREST);
    };
}

}  // namespace simulator
