#include <array>
#include <cstdint>

#include "gemmsmith/batched.h"
#include "tests/cpp/runtime/support.h"

namespace gemmsmith::test {
namespace {

TEST(Fp8Output, ComesFromAGemmAndAnEinsumInC) {
    constexpr std::uint16_t kSevenInBF16 = 0x40e0;
    constexpr std::array<std::uint16_t, 2> kWeights = {0x4300, 0xc280};  // 128 and -64
    constexpr std::array<std::uint8_t, 2> kExpected = {0x7e, 0xf6};      // 448 and -224
    std::array<std::uint8_t, 2> codes{};
    float scale = 0;
    const gemmsmith_tensor a = gemmsmith_matrix(&kSevenInBF16, GEMMSMITH_BFLOAT16, GEMMSMITH_CPU, 1, 1);
    const gemmsmith_tensor b = gemmsmith_matrix(kWeights.data(), GEMMSMITH_BFLOAT16, GEMMSMITH_CPU, 2, 1);
    const gemmsmith_tensor d = gemmsmith_matrix(codes.data(), GEMMSMITH_FLOAT8_E4M3, GEMMSMITH_CPU, 1, 2);
    const gemmsmith_tensor d_scales = gemmsmith_matrix(&scale, GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 1);
    EXPECT_EQ(gemmsmith_bf16_gemm_nt(&a, &b, &d, nullptr, nullptr), GEMMSMITH_INVALID_ARGUMENT);

    const double alpha = 4;
    const gemmsmith_gemm_options options{.size = sizeof(options), .alpha = &alpha, .d_scales = &d_scales};
    ASSERT_EQ(gemmsmith_bf16_gemm_nt(&a, &b, &d, &options, nullptr), GEMMSMITH_OK) << gemmsmith_last_error();
    EXPECT_EQ(codes, kExpected);
    EXPECT_EQ(scale, 8);

    codes = {};
    const gemmsmith_einsum_options einsum{.size = sizeof(einsum), .d_scales = &d_scales};
    ASSERT_EQ(gemmsmith_einsum("mk,nk->mn", &a, &b, &d, &einsum, nullptr), GEMMSMITH_OK) << gemmsmith_last_error();
    EXPECT_EQ(codes, kExpected);
    EXPECT_EQ(scale, 2);
}

}  // namespace
}  // namespace gemmsmith::test
