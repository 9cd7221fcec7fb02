// What every part of the simulator uses.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <type_traits>

namespace simulator {

using u8 = std::uint8_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i64 = std::int64_t;

constexpr int kLanes = 32;
constexpr u32 kAllLanes = 0xffffffff;

// One register in each lane of a warp. Bits above the register's width mean nothing.
using Lanes = std::array<u64, kLanes>;

// A mistake of the kernel. The scheduler adds which instruction and which warp made it.
struct Fault {
    std::string text;
};

template <typename... Parts>
std::string join(const Parts&... parts) {
    std::string text;
    const auto append = [&]<typename Part>(const Part& part) {
        if constexpr (std::is_arithmetic_v<Part>) {
            text += std::to_string(part);
        } else {
            text += part;
        }
    };
    (append(parts), ...);
    return text;
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fault(const Parts&... parts) {
    throw Fault{join(parts...)};
}

constexpr u64 low_bits(u64 value, u64 count) {
    return count >= 64 ? value : value & ((u64{1} << count) - 1);
}

constexpr u32 bit_field(u64 value, int first, int count) {
    return static_cast<u32>(low_bits(value >> first, count));
}

// The lanes of a mask: `for (const int lane : LanesOf{mask})`.
struct LanesOf {
    u32 mask;

    [[nodiscard]] LanesOf begin() const { return *this; }
    [[nodiscard]] static LanesOf end() { return {0}; }
    int operator*() const { return std::countr_zero(mask); }
    void operator++() { mask &= mask - 1; }
    bool operator==(const LanesOf&) const = default;
};

}  // namespace simulator
