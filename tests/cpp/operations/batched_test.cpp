// The calls of gemmsmith/batched.h, and GEMMSMITH_CHECK=2 on their kinds of problem.
#include "gemmsmith/batched.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <string>

#include "backends/cpu/gemm.h"
#include "dispatch/verify/checked_run.h"
#include "tests/cpp/runtime/support.h"

namespace gemmsmith::test {
namespace {

using Four = std::array<float, 4>;

testing::AssertionResult refused(gemmsmith_status status, const std::string& phrase) {
    const std::string text = gemmsmith_last_error();
    if (status != GEMMSMITH_INVALID_ARGUMENT || text.find(phrase) == std::string::npos) {
        return testing::AssertionFailure() << "status " << status << ": " << text;
    }
    return testing::AssertionSuccess();
}

gemmsmith_tensor square(const void* data, gemmsmith_dtype dtype) {
    return gemmsmith_matrix(data, dtype, GEMMSMITH_CPU, 2, 2);
}

// Every operand is [1 2; 2 3], whose square is [5 8; 8 13].
class Batched : public testing::Test {
protected:
    Four values = {1, 2, 2, 3};
    std::array<std::uint16_t, 4> bf16_codes = {0x3F80, 0x4000, 0x4000, 0x4040};
    std::array<std::uint8_t, 4> fp8_codes = {0x38, 0x40, 0x40, 0x44};
    std::array<float, 2> row_scales = {1, 2};
    Four addends = {100, 200, 300, 400};
    Four result = {};
    gemmsmith_tensor fp32 = square(values.data(), GEMMSMITH_FLOAT32);
    gemmsmith_tensor bf16 = square(bf16_codes.data(), GEMMSMITH_BFLOAT16);
    gemmsmith_tensor fp8 = square(fp8_codes.data(), GEMMSMITH_FLOAT8_E4M3);
    gemmsmith_tensor scales = gemmsmith_matrix(row_scales.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 2, 1);
    gemmsmith_tensor c = square(addends.data(), GEMMSMITH_FLOAT32);
    gemmsmith_tensor d = square(result.data(), GEMMSMITH_FLOAT32);
};

TEST_F(Batched, EinsumAppliesItsOptions) {
    ASSERT_EQ(gemmsmith_einsum("mk,nk", &bf16, &bf16, &d, nullptr, nullptr), GEMMSMITH_OK);
    EXPECT_EQ(result, (Four{5, 8, 8, 13}));
    const gemmsmith_einsum_options options{
        .size = sizeof(options), .c = &c, .recipe_a = {1, 128}, .recipe_b = {1, 128}};
    ASSERT_EQ(gemmsmith_fp8_einsum("mk,nk->mn", &fp8, &scales, &fp8, &scales, &d, &options, nullptr), GEMMSMITH_OK);
    EXPECT_EQ(result, (Four{105, 216, 316, 452}));

    EXPECT_TRUE(refused(gemmsmith_einsum(nullptr, &bf16, &bf16, &d, nullptr, nullptr), "einsum: expr is NULL"));
    EXPECT_TRUE(refused(gemmsmith_einsum("mk,nk", &bf16, &bf16, &d, &options, nullptr), "a recipe was given"));
    EXPECT_TRUE(
        refused(gemmsmith_fp8_einsum("mk,nk", &fp8, &scales, &fp8, nullptr, &d, &options, nullptr), "b has no scales"));
    const gemmsmith_einsum_options cublaslt{.size = sizeof(cublaslt), .use_cublaslt = 1};
    EXPECT_TRUE(
        refused(gemmsmith_fp8_einsum("mk,nk", &fp8, &scales, &fp8, &scales, &d, &cublaslt, nullptr), "use_cublaslt"));
}

TEST_F(Batched, SymmetricGemmsApplyTheirOptions) {
    const double alpha = 2;
    const double beta = -1;
    const gemmsmith_symmetric_options options{.size = sizeof(options), .c = &c, .alpha = &alpha, .beta = &beta};
    ASSERT_EQ(gemmsmith_batched_syrk(&fp32, &d, &options, nullptr), GEMMSMITH_OK);
    EXPECT_EQ(result, (Four{-90, -184, -284, -374}));
    ASSERT_EQ(gemmsmith_batched_symm(&fp32, &c, &d, nullptr, nullptr), GEMMSMITH_OK);
    EXPECT_EQ(result, (Four{700, 1000, 1100, 1600}));
    EXPECT_TRUE(refused(gemmsmith_batched_symm(&fp32, nullptr, &d, nullptr, nullptr), "batched_symm: b is NULL"));
}

TEST_F(Batched, SkipHeadMidLeavesItsGaps) {
    std::array<float, 6> wide = {-1, -1, -1, -1, -1, -1};
    d = gemmsmith_matrix(wide.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 2, 3);
    const std::array<std::int64_t, 3> splits = {1, 1, 1};
    const double alpha = 2;
    gemmsmith_gemm_options options{
        .size = sizeof(options), .alpha = &alpha, .recipe_a = {1, 128}, .recipe_b = {1, 128}};
    const auto multiply = [&](const std::int64_t* head_splits) {
        return gemmsmith_fp8_gemm_nt_skip_head_mid(&fp8, &scales, &fp8, &scales, &d, head_splits, &options, nullptr);
    };
    ASSERT_EQ(multiply(splits.data()), GEMMSMITH_OK);
    EXPECT_EQ(wide, (std::array<float, 6>{10, -1, 32, 32, -1, 104}));
    EXPECT_TRUE(refused(multiply(nullptr), "head_splits is NULL"));
    options.c = &d;
    EXPECT_TRUE(refused(multiply(splits.data()), "c was given"));
}

TEST_F(Batched, CheckFindsAWrongElement) {
    const auto check = [&](const GemmProblem& problem, std::string_view place) {
        float error = 0;
        const auto run = [&] {
            dispatch::run_checked(problem, {}, {}, CheckLevel::kResults, [&](const GemmProblem&, const CallContext&) {
                cpu::run_gemm(problem);
                result.back() += error;
            });
        };
        run();
        error = 1;
        expect_error(ErrorKind::kInternal, {place}, run);
    };
    const Operand rows{.values = {.data = values.data(), .row_stride = 1, .column_stride = 1, .group_stride = 2},
                       .format = {.element = DType::kFP32}};
    GemmProblem problem{.m = 2,
                        .n = 2,
                        .k = 1,
                        .a = rows,
                        .b = rows,
                        .d = {.data = result.data(), .row_stride = 2, .column_stride = 1},
                        .groups = {.kind = Grouping::kSummed, .count = 2}};
    check(problem, "row 1, column 1, but");

    problem.m = 1;
    problem.d.group_stride = 2;
    problem.groups.kind = Grouping::kBatch;
    check(problem, "row 0, column 1 of group 1");

    problem.groups = {};
    problem.epilogue.gaps = {.left = 1, .mid = 2, .right = 1};
    check(problem, "row 0, column 3");
}

}  // namespace
}  // namespace gemmsmith::test
