// Uses libgemmsmith.so through its public headers alone.
#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <string>
#include <thread>

#include "gemmsmith/gemmsmith.hpp"
#include "gemmsmith/quantize.h"

namespace {

testing::AssertionResult refused(gemmsmith_status status, const std::string& phrase) {
    const std::string text = gemmsmith_last_error();
    if (status != GEMMSMITH_INVALID_ARGUMENT || text.find(phrase) == std::string::npos) {
        return testing::AssertionFailure() << "status " << status << ": " << text;
    }
    return testing::AssertionSuccess();
}

// [1 2] * 2 times the transpose of [1 1; 2 3] * 4, which is [24 64].
class CApi : public testing::Test {
protected:
    using Pair = std::array<float, 2>;

    gemmsmith_status multiply(const gemmsmith_gemm_options* options = nullptr,
                              const gemmsmith_context* context = nullptr) {
        return gemmsmith_fp8_gemm_nt(&a, &a_scales, &b, &b_scales, &d, options, context);
    }

    std::array<std::uint8_t, 2> a_codes = {0x38, 0x40};
    std::array<std::uint8_t, 4> b_codes = {0x38, 0x38, 0x40, 0x44};
    Pair scales = {2, 4};
    Pair bias_values = {100, 200};
    Pair result = {-1, -2};
    gemmsmith_tensor a = gemmsmith_matrix(a_codes.data(), GEMMSMITH_FLOAT8_E4M3, GEMMSMITH_CPU, 1, 2);
    gemmsmith_tensor a_scales = gemmsmith_matrix(scales.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 1);
    gemmsmith_tensor b = gemmsmith_matrix(b_codes.data(), GEMMSMITH_FLOAT8_E4M3, GEMMSMITH_CPU, 2, 2);
    gemmsmith_tensor b_scales = gemmsmith_matrix(&scales[1], GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 1);
    gemmsmith_tensor d = gemmsmith_matrix(result.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 2);
    gemmsmith_tensor bias = gemmsmith_vector(bias_values.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 2);
};

TEST_F(CApi, MultipliesWithNoOptions) {
    ASSERT_EQ(multiply(), GEMMSMITH_OK);
    EXPECT_EQ(result, (Pair{24, 64}));
}

TEST_F(CApi, WritesBothSixteenBitFormats) {
    std::array<std::uint16_t, 2> codes{};
    d = gemmsmith_matrix(codes.data(), GEMMSMITH_BFLOAT16, GEMMSMITH_CPU, 1, 2);
    ASSERT_EQ(multiply(), GEMMSMITH_OK);
    EXPECT_EQ(codes[1], 0x4280);
    d.dtype = GEMMSMITH_FLOAT16;
    ASSERT_EQ(multiply(), GEMMSMITH_OK);
    EXPECT_EQ(codes[1], 0x5400);
}

TEST_F(CApi, TakesScalesThatSpanK) {
    b_scales = gemmsmith_matrix(scales.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 2, 1);
    const gemmsmith_gemm_options options{.size = sizeof(options), .recipe_a = {1, 2}, .recipe_b = {1, 2}};
    ASSERT_EQ(multiply(&options), GEMMSMITH_OK);
    EXPECT_EQ(result, (Pair{12, 64}));
}

TEST_F(CApi, LinearAppliesItsActivationAfterTheBias) {
    Pair x_values = {448, -224};  // which FP8 holds with a scale of 1
    const gemmsmith_tensor x = gemmsmith_matrix(x_values.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 2);
    b_scales = gemmsmith_vector(scales.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 2);
    bias_values = {-450, -893};
    gemmsmith_linear_options options{.size = sizeof(options), .bias = &bias, .activation = GEMMSMITH_ACTIVATION_RELU2};
    const auto run = [&] { return gemmsmith_linear(&x, &b, &b_scales, &d, &options, nullptr); };
    ASSERT_EQ(run(), GEMMSMITH_OK);
    EXPECT_EQ(result, (Pair{0, 9}));
    options.activation = 6;
    EXPECT_TRUE(refused(run(), "linear: activation is 6"));
    options.size = offsetof(gemmsmith_linear_options, activation);  // as a program built for release 0.1 passes it
    ASSERT_EQ(run(), GEMMSMITH_OK);
    EXPECT_EQ(result, (Pair{-2, 3}));
}

TEST_F(CApi, AppliesEveryOption) {
    const double alpha = 0.5;
    gemmsmith_gemm_options options{
        .size = sizeof(options), .c = &d, .bias = &bias, .alpha = &alpha, .recipe_a = {1, 128}, .recipe_b = {128, 128}};
    ASSERT_EQ(multiply(&options), GEMMSMITH_OK);
    EXPECT_EQ(result, (Pair{111, 230}));
    options.recipe_b[1] = 64;
    EXPECT_TRUE(refused(multiply(&options), "recipe_b is (128, 64)"));
}

TEST_F(CApi, ReadsNoFurtherThanAnOlderStruct) {
    const gemmsmith_gemm_options options{.size = offsetof(gemmsmith_gemm_options, bias), .c = &d, .bias = &bias};
    ASSERT_EQ(multiply(&options), GEMMSMITH_OK);
    EXPECT_EQ(result, (Pair{23, 62}));
}

TEST_F(CApi, TakesANewerStructUnlessItUsesANewField) {
    struct {
        gemmsmith_gemm_options known;
        std::int64_t later;
    } options{.known = {.size = sizeof(options), .bias = &bias}};
    ASSERT_EQ(multiply(&options.known), GEMMSMITH_OK);
    EXPECT_EQ(result, (Pair{124, 264}));
    options.later = 1;
    EXPECT_TRUE(refused(multiply(&options.known), "Upgrade the library"));
}

TEST_F(CApi, RefusesMalformedStructs) {
    for (const std::size_t size : {std::size_t{0}, std::size_t{12}, std::size_t{1} << 40}) {
        const gemmsmith_gemm_options options{.size = size};
        EXPECT_TRUE(refused(multiply(&options), "options->size is " + std::to_string(size)));
    }
    const gemmsmith_context context{.size = sizeof(context), .release = [](void*, void*, int, void*) {}};
    EXPECT_TRUE(refused(multiply(nullptr, &context), "release without allocate"));
    EXPECT_TRUE(refused(gemmsmith_fp8_gemm_nt(&a, &a_scales, nullptr, &b_scales, &d, nullptr, nullptr), "b is NULL"));
    EXPECT_TRUE(refused(gemmsmith_fp8_gemm_nt(&a, nullptr, &b, &b_scales, &d, nullptr, nullptr), "a has no scales"));
    b.device = 1;
    EXPECT_TRUE(refused(multiply(), "b is on cuda:1, but a is on cpu"));
    b.device = -2;
    EXPECT_TRUE(refused(multiply(), "b has device -2"));
    b.dtype = 0;
    EXPECT_TRUE(refused(multiply(), "b has dtype 0"));
    b.rank = 77;
    EXPECT_TRUE(refused(multiply(), "b has rank 77"));
    EXPECT_EQ(result, (Pair{-1, -2}));
}

TEST_F(CApi, ReportsAGpuThatIsNotThere) {
    a.device = a_scales.device = b.device = b_scales.device = d.device = 9999;
    EXPECT_NE(multiply(), GEMMSMITH_OK);
    EXPECT_STRNE(gemmsmith_last_error(), "");
    EXPECT_EQ(result, (Pair{-1, -2}));
}

TEST_F(CApi, WarmupNamesATargetThatHasNoKernels) {
    EXPECT_NE(gemmsmith_warmup("sm_13"), GEMMSMITH_OK);
    EXPECT_NE(std::strstr(gemmsmith_last_error(), "sm_13"), nullptr) << gemmsmith_last_error();
}

TEST_F(CApi, KeepsAnErrorForEachThread) {
    const gemmsmith_status status = gemmsmith_set_tc_util(200);
    std::thread([] {
        EXPECT_STREQ(gemmsmith_last_error(), "");
        EXPECT_TRUE(refused(gemmsmith_set_num_sms(-5), "-5"));
    }).join();
    EXPECT_TRUE(refused(status, "200"));
}

TEST_F(CApi, SettingsReadBack) {
    const auto round_trip = [](auto set, auto get, auto value, auto usual) {
        decltype(value) read = -1;
        EXPECT_EQ(set(value), GEMMSMITH_OK);
        EXPECT_EQ(get(&read), GEMMSMITH_OK);
        EXPECT_EQ(read, value);
        EXPECT_TRUE(refused(get(nullptr), "is NULL"));
        EXPECT_EQ(set(usual), GEMMSMITH_OK);
    };
    round_trip(gemmsmith_set_num_sms, gemmsmith_get_num_sms, std::int64_t{7}, 0);
    round_trip(gemmsmith_set_pdl, gemmsmith_get_pdl, 0, 1);
    round_trip(gemmsmith_set_tc_util, gemmsmith_get_tc_util, std::int64_t{30}, 100);
    round_trip(gemmsmith_set_mk_alignment_for_contiguous_layout, gemmsmith_get_mk_alignment_for_contiguous_layout,
               std::int64_t{64}, 128);
    EXPECT_TRUE(refused(gemmsmith_set_block_size_multiple_of(1, -1), "for n is -1"));
}

TEST_F(CApi, FillsStatsOfAnyRelease) {
    const std::int64_t before = gemmsmith::stats().cpu_calls;
    ASSERT_EQ(multiply(), GEMMSMITH_OK);
    struct {
        gemmsmith_stats known;
        std::int64_t later;
    } newer{.known = {.size = sizeof(newer)}, .later = -1};
    ASSERT_EQ(gemmsmith_get_stats(&newer.known), GEMMSMITH_OK);
    EXPECT_EQ(newer.known.cpu_calls, before + 1);
    EXPECT_EQ(newer.known.size, sizeof(newer));
    EXPECT_EQ(newer.later, 0);

    gemmsmith_stats older{.size = offsetof(gemmsmith_stats, cpu_calls), .launches = -1, .cpu_calls = -1};
    ASSERT_EQ(gemmsmith_get_stats(&older), GEMMSMITH_OK);
    EXPECT_EQ(older.launches, 0);
    EXPECT_EQ(older.cpu_calls, -1);
    EXPECT_TRUE(refused(gemmsmith_get_stats(nullptr), "stats is NULL"));
}

TEST_F(CApi, HeaderAndLibraryHaveOneVersion) {
    EXPECT_EQ(gemmsmith_version(), std::to_string(GEMMSMITH_VERSION_MAJOR) + "." +
                                       std::to_string(GEMMSMITH_VERSION_MINOR) + "." +
                                       std::to_string(GEMMSMITH_VERSION_PATCH));
}

TEST_F(CApi, TakesMxfp4Weights) {
    std::array<std::uint8_t, 2> pairs = {0x72, 0x1d};  // 1 and 6; -3 and 0.5
    std::array<std::uint8_t, 2> exponents = {128, 125};
    float one = 1;
    a_scales = gemmsmith_matrix(&one, GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 1);
    b = gemmsmith_matrix(pairs.data(), GEMMSMITH_FLOAT4_E2M1_X2, GEMMSMITH_CPU, 2, 1);
    b_scales = gemmsmith_matrix(exponents.data(), GEMMSMITH_FLOAT8_E8M0, GEMMSMITH_CPU, 2, 1);
    ASSERT_EQ(multiply(nullptr), GEMMSMITH_OK);
    EXPECT_EQ(result, (Pair{26, -0.5}));
}

TEST_F(CApi, CppHeaderPassesOptionsAndThrows) {
    gemmsmith::fp8_gemm_nt({a, a_scales}, {b, b_scales}, d, {.c = d, .bias = bias, .alpha = 0.5});
    EXPECT_EQ(result, (Pair{111, 230}));
    try {
        gemmsmith::fp8_gemm_nt({a, a_scales}, {b, b_scales}, d, {.recipe_a = {1, 128}, .recipe_b = {1, 64}});
        FAIL() << "the call was accepted";
    } catch (const gemmsmith::Error& error) {
        EXPECT_TRUE(refused(error.status(), "recipe_b is (1, 64)"));
        EXPECT_STREQ(error.what(), gemmsmith_last_error());
    }
}

}  // namespace
