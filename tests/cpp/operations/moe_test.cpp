#include "gemmsmith/moe.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "tests/cpp/runtime/stand_in/stand_in.h"
#include "tests/cpp/runtime/support.h"

namespace gemmsmith::test {
namespace {

TEST(Moe, RunsOnTheCpuFromC) {
    constexpr std::uint8_t kOneInE4M3 = 0x38;
    const std::array<std::uint8_t, 2> ones{kOneInE4M3, kOneInE4M3};
    const std::array<float, 3> scales{32, 2, 3};
    const std::array<std::int64_t, 3> numbers{1, 0, -1};
    const std::array<float, 3> shares{0.5F, 1, 1};
    const std::array<std::int32_t, 2> places{-1, 0};
    const double clamp = 28;
    float result = 0;
    const gemmsmith_tensor x = gemmsmith_matrix(ones.data(), GEMMSMITH_FLOAT8_E4M3, GEMMSMITH_CPU, 1, 1);
    const gemmsmith_tensor gate_up = gemmsmith_matrices(ones.data(), GEMMSMITH_FLOAT8_E4M3, GEMMSMITH_CPU, 1, 2, 1);
    const gemmsmith_tensor down = gemmsmith_matrices(ones.data(), GEMMSMITH_FLOAT8_E4M3, GEMMSMITH_CPU, 1, 1, 1);
    const gemmsmith_tensor x_scales = gemmsmith_matrix(scales.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 1);
    const gemmsmith_tensor gate_up_scales = gemmsmith_matrices(&scales[1], GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 1, 1);
    const gemmsmith_tensor down_scales = gemmsmith_matrices(&scales[2], GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 1, 1);
    const gemmsmith_tensor indices = gemmsmith_matrix(numbers.data(), GEMMSMITH_INT64, GEMMSMITH_CPU, 1, 3);
    const gemmsmith_tensor weights = gemmsmith_matrix(shares.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 3);
    const gemmsmith_tensor map = gemmsmith_vector(places.data(), GEMMSMITH_INT32, GEMMSMITH_CPU, 2);
    const gemmsmith_tensor out = gemmsmith_matrix(&result, GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 1);
    const gemmsmith_moe_options options{sizeof(options), &x_scales, &gate_up_scales, &down_scales, &map, &clamp};
    EXPECT_EQ(gemmsmith_moe(&x, &gate_up, &down, &indices, &weights, &out, nullptr, nullptr),
              GEMMSMITH_INVALID_ARGUMENT);
    ASSERT_EQ(gemmsmith_moe(&x, &gate_up, &down, &indices, &weights, &out, &options, nullptr), GEMMSMITH_OK)
        << gemmsmith_last_error();
    EXPECT_EQ(result, 28 * 28 / 2 * 3);

    const double beta = 4;
    const gemmsmith_tensor bias = gemmsmith_matrix(&scales[1], GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 1);
    gemmsmith_moe_options biased = options;
    biased.activation_beta = &beta;
    biased.down_bias = &bias;
    ASSERT_EQ(gemmsmith_moe(&x, &gate_up, &down, &indices, &weights, &out, &biased, nullptr), GEMMSMITH_OK);
    EXPECT_EQ(result, (28 * 32 * 3 + 2) / 2);

    biased.size = offsetof(gemmsmith_moe_options, activation);  // as release 0.1 had it
    ASSERT_EQ(gemmsmith_moe(&x, &gate_up, &down, &indices, &weights, &out, &biased, nullptr), GEMMSMITH_OK);
    EXPECT_EQ(result, 28 * 28 / 2 * 3);
}

ISOLATED_TEST(Moe, ManyRowsAreFiveLaunchesAndOneAllocationEvenInACapture) {
    const auto address = [](std::uintptr_t place) { return reinterpret_cast<void*>(place << 32); };
    const gemmsmith_tensor x = gemmsmith_matrix(address(1), GEMMSMITH_BFLOAT16, 0, 4096, 7168);
    const gemmsmith_tensor gate_up = gemmsmith_matrices(address(2), GEMMSMITH_FLOAT8_E4M3, 0, 32, 4096, 7168);
    const gemmsmith_tensor down = gemmsmith_matrices(address(3), GEMMSMITH_FLOAT8_E4M3, 0, 32, 7168, 2048);
    const gemmsmith_tensor gate_up_scales = gemmsmith_matrices(address(4), GEMMSMITH_FLOAT32, 0, 32, 32, 56);
    const gemmsmith_tensor down_scales = gemmsmith_matrices(address(5), GEMMSMITH_FLOAT32, 0, 32, 56, 16);
    const gemmsmith_tensor indices = gemmsmith_matrix(address(6), GEMMSMITH_INT32, 0, 4096, 8);
    const gemmsmith_tensor weights = gemmsmith_matrix(address(7), GEMMSMITH_FLOAT32, 0, 4096, 8);
    const gemmsmith_tensor out = gemmsmith_matrix(address(8), GEMMSMITH_BFLOAT16, 0, 4096, 7168);
    const gemmsmith_moe_options options{sizeof(options), nullptr, &gate_up_scales, &down_scales};
    const gemmsmith_context context{.size = sizeof(context), .stream = stand_in::create_stream(0)};
    stand_in::begin_capture(context.stream);
    ASSERT_EQ(gemmsmith_moe(&x, &gate_up, &down, &indices, &weights, &out, &options, &context), GEMMSMITH_OK)
        << gemmsmith_last_error();
    EXPECT_TRUE(stand_in::end_capture(context.stream));

    const stand_in::Record& record = stand_in::record();
    ASSERT_EQ(record.launches.size(), 5);
    EXPECT_TRUE(record.launches[2].kernel.ends_with("swiglu"));
    ASSERT_EQ(record.allocations.size(), 1);
    EXPECT_LE(record.allocations[0].bytes, std::size_t{4096} * 8 * (2 * 7168 + 2048 + 128));
    EXPECT_TRUE(record.allocations[0].freed);
}

}  // namespace
}  // namespace gemmsmith::test
