#include "gemmsmith/mlp.h"

#include <cstdint>

#include "gemmsmith/quantize.h"
#include "tests/cpp/runtime/stand_in/stand_in.h"
#include "tests/cpp/runtime/support.h"

namespace gemmsmith::test {
namespace {

TEST(Mlp, ItAndLinearAddToTheirOutputFromC) {
    constexpr std::uint8_t kOneInE4M3 = 0x38;
    const float input = 7;
    const float factor = 2;
    float result = 5;
    const gemmsmith_tensor x = gemmsmith_matrix(&input, GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 1);
    const gemmsmith_tensor weight = gemmsmith_matrix(&kOneInE4M3, GEMMSMITH_FLOAT8_E4M3, GEMMSMITH_CPU, 1, 1);
    const gemmsmith_tensor scale = gemmsmith_matrix(&factor, GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 1);
    const gemmsmith_tensor out = gemmsmith_matrix(&result, GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 1);
    gemmsmith_mlp_options options{.size = sizeof(options), .residual = &out, .activation = GEMMSMITH_GATE_RELU2 + 1};
    EXPECT_EQ(gemmsmith_mlp(&x, &weight, &scale, &weight, &scale, &out, &options, nullptr), GEMMSMITH_INVALID_ARGUMENT);
    options.activation = GEMMSMITH_GATE_RELU2;
    ASSERT_EQ(gemmsmith_mlp(&x, &weight, &scale, &weight, &scale, &out, &options, nullptr), GEMMSMITH_OK)
        << gemmsmith_last_error();
    EXPECT_EQ(result, 5 + 14 * 14 * 2);

    const gemmsmith_linear_options adds{.size = sizeof(adds), .residual = &out};
    ASSERT_EQ(gemmsmith_linear(&x, &weight, &scale, &out, &adds, nullptr), GEMMSMITH_OK) << gemmsmith_last_error();
    EXPECT_EQ(result, 5 + 14 * 14 * 2 + 14);
}

ISOLATED_TEST(Mlp, IsAtMostFourLaunchesAndOneAllocationEvenInACapture) {
    const auto address = [](std::uintptr_t place) { return reinterpret_cast<void*>(place << 32); };
    const gemmsmith_tensor x = gemmsmith_matrix(address(1), GEMMSMITH_BFLOAT16, 0, 4096, 7168);
    const gemmsmith_tensor gate_up = gemmsmith_matrix(address(2), GEMMSMITH_FLOAT8_E4M3, 0, 4096, 7168);
    const gemmsmith_tensor down = gemmsmith_matrix(address(3), GEMMSMITH_FLOAT8_E4M3, 0, 7168, 2048);
    const gemmsmith_tensor gate_up_scales = gemmsmith_matrix(address(4), GEMMSMITH_FLOAT32, 0, 32, 56);
    const gemmsmith_tensor down_scales = gemmsmith_matrix(address(5), GEMMSMITH_FLOAT32, 0, 56, 16);
    const gemmsmith_tensor out = gemmsmith_matrix(address(6), GEMMSMITH_BFLOAT16, 0, 4096, 7168);
    const gemmsmith_mlp_options options{.size = sizeof(options), .residual = &x};
    const gemmsmith_context context{.size = sizeof(context), .stream = stand_in::create_stream(0)};
    stand_in::begin_capture(context.stream);
    ASSERT_EQ(gemmsmith_mlp(&x, &gate_up, &gate_up_scales, &down, &down_scales, &out, &options, &context), GEMMSMITH_OK)
        << gemmsmith_last_error();
    EXPECT_TRUE(stand_in::end_capture(context.stream));

    const stand_in::Record& record = stand_in::record();
    EXPECT_LE(record.launches.size(), 4);
    ASSERT_EQ(record.allocations.size(), 1);
    EXPECT_TRUE(record.allocations[0].freed);
}

}  // namespace
}  // namespace gemmsmith::test
