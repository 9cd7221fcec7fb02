#pragma once

namespace gemmsmith {

// value + divisor must not overflow.
template <typename T, typename U>
constexpr T ceil_div(T value, U divisor) {
    return static_cast<T>((value + divisor - 1) / divisor);
}

template <typename T, typename U>
constexpr T round_up(T value, U multiple) {
    return static_cast<T>(ceil_div(value, multiple) * multiple);
}

template <typename T>
constexpr T smaller(T left, T right) {
    return right < left ? right : left;
}

template <typename T>
constexpr T larger(T left, T right) {
    return left < right ? right : left;
}

}  // namespace gemmsmith
