#include "backends/cpu/microkernel.h"

#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>

namespace gemmsmith::cpu {
namespace {

using Float4 [[gnu::vector_size(16)]] = float;
using Float8 [[gnu::vector_size(32)]] = float;
using Float16 [[gnu::vector_size(64)]] = float;

template <typename Vector>
constexpr std::ptrdiff_t kLanes = sizeof(Vector) / sizeof(float);

// A microtile of kRows rows by two vectors of columns, whose partial sums stay in registers. It is always inlined, so
// that it takes on the instruction set of its caller.
template <typename Vector, int kRows>
[[gnu::always_inline]] inline void add_microtile(const MicrokernelArguments& block, std::ptrdiff_t row,
                                                 std::ptrdiff_t column) {
    const float* a = block.a + row * kScaleBlock;
    const float* b = block.b + column;
    std::array<std::array<Vector, 2>, kRows> partial{};
    for (std::ptrdiff_t k = 0; k < block.depth; ++k) {
        Vector left;
        Vector right;
        std::memcpy(&left, b + k * kStripWidth, sizeof(Vector));
        std::memcpy(&right, b + k * kStripWidth + kLanes<Vector>, sizeof(Vector));
#pragma GCC unroll 8
        for (std::ptrdiff_t i = 0; i < kRows; ++i) {
            partial[i][0] += a[i * kScaleBlock + k] * left;
            partial[i][1] += a[i * kScaleBlock + k] * right;
        }
    }

    std::array<float, 2 * kLanes<Vector>> b_scales;
    std::memcpy(b_scales.data(), block.b_scales + column, sizeof(b_scales));
#pragma GCC unroll 8
    for (std::ptrdiff_t i = 0; i < kRows; ++i) {
        std::array<float, 2 * kLanes<Vector>> values;
        std::memcpy(values.data(), partial[i].data(), sizeof(values));
        const float a_scale = block.a_scales[row + i];
        float* accumulator = block.accumulator + (row + i) * kStripWidth + column;
#pragma GCC unroll 1  // left as a loop, it is vectorised
        for (std::size_t j = 0; j < values.size(); ++j) {
            accumulator[j] = std::fma(values[j], a_scale * b_scales[j], accumulator[j]);
        }
    }
}

template <typename Vector, int kRows>
[[gnu::always_inline]] inline void add_microtiles(const MicrokernelArguments& block) {
    for (std::ptrdiff_t column = 0; column < kStripWidth; column += 2 * kLanes<Vector>) {
        std::ptrdiff_t row = 0;
        for (; row + kRows <= block.rows; row += kRows) {
            add_microtile<Vector, kRows>(block, row, column);
        }
        for (; row < block.rows; ++row) {
            add_microtile<Vector, 1>(block, row, column);
        }
    }
}

void add_plain(const MicrokernelArguments& block) {
    add_microtiles<Float4, 4>(block);
}

#if defined(__x86_64__)
[[gnu::target("avx2,fma")]] void add_avx2(const MicrokernelArguments& block) {
    add_microtiles<Float8, 4>(block);
}

[[gnu::target("avx512f,fma")]] void add_avx512(const MicrokernelArguments& block) {
    add_microtiles<Float16, 8>(block);
}
#endif

}  // namespace

std::span<const Microkernel> microkernels() {
#if defined(__x86_64__)
    static constexpr std::array kVersions = {add_plain, add_avx2, add_avx512};
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
        return std::span(kVersions).first(1);
    }
    if (!__builtin_cpu_supports("avx512f")) {
        return std::span(kVersions).first(2);
    }
#else
    static constexpr std::array kVersions = {add_plain};
#endif
    return kVersions;
}

}  // namespace gemmsmith::cpu
