#include "gemmsmith/quantize.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <string_view>

namespace gemmsmith::test {
namespace {

constexpr std::array<float, 4> kValues = {448, 1, -2, 896};

TEST(Quantize, WritesBothPairsFromCAndFeedsLinear) {
    std::array<std::uint8_t, 4> codes{};
    std::array<std::uint8_t, 4> transposed_codes{};
    std::array<float, 2> factors{};
    std::array<float, 2> transposed_factors{};
    const gemmsmith_tensor x = gemmsmith_matrix(kValues.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 2, 2);
    const gemmsmith_tensor data = gemmsmith_matrix(codes.data(), GEMMSMITH_FLOAT8_E4M3, GEMMSMITH_CPU, 2, 2);
    const gemmsmith_tensor transposed =
        gemmsmith_matrix(transposed_codes.data(), GEMMSMITH_FLOAT8_E4M3, GEMMSMITH_CPU, 2, 2);
    gemmsmith_tensor scales = gemmsmith_matrix(factors.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 2, 1);
    const gemmsmith_tensor transposed_scales =
        gemmsmith_matrix(transposed_factors.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 2, 1);

    gemmsmith_quantize_options options{
        .size = sizeof(options), .transposed_data = &data, .transposed_scales = &transposed_scales};
    EXPECT_EQ(gemmsmith_quantize(&x, &data, &scales, &options, nullptr), GEMMSMITH_INVALID_ARGUMENT);
    EXPECT_NE(std::string_view(gemmsmith_last_error()).find("overlaps transposed_data"), std::string_view::npos);
    EXPECT_EQ(gemmsmith_quantize(&x, &data, &x, nullptr, nullptr), GEMMSMITH_INVALID_ARGUMENT);
    EXPECT_EQ(codes, (std::array<std::uint8_t, 4>{}));

    options.transposed_data = &transposed;
    ASSERT_EQ(gemmsmith_quantize(&x, &data, &scales, &options, nullptr), GEMMSMITH_OK) << gemmsmith_last_error();
    EXPECT_EQ(codes, (std::array<std::uint8_t, 4>{0x7e, 0x38, 0xb8, 0x7e}));
    EXPECT_EQ(transposed_codes, (std::array<std::uint8_t, 4>{0x7e, 0xc0, 0x30, 0x7e}));
    EXPECT_EQ(factors, (std::array<float, 2>{1, 2}));
    EXPECT_EQ(transposed_factors, factors);

    std::array<float, 4> results{};
    const gemmsmith_tensor out = gemmsmith_matrix(results.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 2, 2);
    scales.shape[0] = 1;
    ASSERT_EQ(gemmsmith_linear(&x, &data, &scales, &out, nullptr, nullptr), GEMMSMITH_OK) << gemmsmith_last_error();
    EXPECT_EQ(results, (std::array<float, 4>{448 * 448 + 1, 0, 0, 896 * 448 + 2}));
}

}  // namespace
}  // namespace gemmsmith::test
