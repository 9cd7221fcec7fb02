#include "gemmsmith/prenorm.h"

#include <array>
#include <cstring>
#include <set>
#include <vector>

#include "backends/generic/kernels.h"
#include "backends/generic/prenorm.h"
#include "launch/known_gpus.h"
#include "tests/cpp/runtime/stand_in/stand_in.h"
#include "tests/cpp/runtime/support.h"

namespace gemmsmith::test {
namespace {

TEST(Prenorm, SplitsOnTheCpuFromC) {
    constexpr std::uint16_t kTwoInBf16 = 0x4000;
    const std::vector<std::uint16_t> a_values(130, kTwoInBf16);
    const std::vector<float> b_values(130, 3);
    std::array<float, 2> results{};
    std::array<float, 2> squares{};
    const gemmsmith_tensor a = gemmsmith_matrix(a_values.data(), GEMMSMITH_BFLOAT16, GEMMSMITH_CPU, 1, 130);
    const gemmsmith_tensor b = gemmsmith_matrix(b_values.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 1, 130);
    const gemmsmith_tensor d = gemmsmith_matrices(results.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 2, 1, 1);
    const gemmsmith_tensor sqr_sum = gemmsmith_matrix(squares.data(), GEMMSMITH_FLOAT32, GEMMSMITH_CPU, 2, 1);
    EXPECT_EQ(gemmsmith_tf32_hc_prenorm_gemm(&a, &b, &d, &sqr_sum, nullptr, nullptr), GEMMSMITH_INVALID_ARGUMENT);
    const gemmsmith_prenorm_options options{.size = sizeof(options), .num_splits = 2};
    ASSERT_EQ(gemmsmith_tf32_hc_prenorm_gemm(&a, &b, &d, &sqr_sum, &options, nullptr), GEMMSMITH_OK);
    EXPECT_EQ(results, (std::array<float, 2>{128 * 6, 2 * 6}));
    EXPECT_EQ(squares, (std::array<float, 2>{128 * 4, 2 * 4}));
}

TEST(Prenorm, PlansCoverTheProblemWithinEverySmLimit) {
    const Gpu gpu = launch::known_gpu("h100");
    Gpu without_clusters = gpu;
    without_clusters.cluster_capacity = {0, gpu.sms};
    std::set<std::pair<int, int>> kernels;
    for (const auto& [m, n, k, splits] : {std::array{1, 24, 28672, 1},
                                          {60, 21, 1480, 3},
                                          {60, 29, 1480, 3},
                                          {250, 29, 1480, 3},
                                          {8192, 24, 7168, 16},
                                          {5, 0, 0, 2}}) {
        const PrenormProblem problem{.m = m, .n = n, .k = k, .splits = splits};
        for (int limit = 0; limit < gpu.sms; ++limit) {
            const auto plan = generic::plan_prenorm(problem, gpu, true, limit, false);
            kernels.emplace(plan.config.rows, plan.config.columns);
            EXPECT_TRUE(plan.grid.clusters > 0 && (limit == 0 || plan.grid.clusters * plan.grid.cluster <= limit));
            EXPECT_EQ(plan.grid.pdl_trigger, limit == 0);
            EXPECT_GE(plan.grid.k_per_cta * plan.grid.cluster, SplitRuns(k, splits).of(0).length);
            EXPECT_LE(plan.config.shared_bytes(), gpu.shared_bytes_per_cta);
        }
        const auto portable = generic::plan_prenorm(problem, without_clusters, false, 0, false);
        EXPECT_EQ(portable.grid.cluster, 1);
        EXPECT_LE(portable.config.shared_bytes(), 99 * 1024);
        const auto small_share = generic::plan_prenorm(problem, without_clusters, true, 0, false);
        EXPECT_EQ(small_share.grid.cluster, 1);
        EXPECT_TRUE(small_share.config.has_clusters);
    }
    EXPECT_EQ(kernels.size(), generic::prenorm_sources(true).size());
}

ISOLATED_TEST(Prenorm, IsOneLaunchEvenInACapture) {
    const auto address = [](std::uintptr_t gigabytes) { return reinterpret_cast<void*>(gigabytes << 30); };
    const gemmsmith_tensor a = gemmsmith_matrix(address(1), GEMMSMITH_BFLOAT16, 1, 4096, 7168);
    gemmsmith_tensor b = gemmsmith_matrix(address(2), GEMMSMITH_FLOAT32, 1, 24, 7168);
    b.strides[0] += 1;
    const gemmsmith_tensor d = gemmsmith_matrix(address(3), GEMMSMITH_FLOAT32, 1, 4096, 24);
    const gemmsmith_tensor sqr_sum = gemmsmith_vector(address(4), GEMMSMITH_FLOAT32, 1, 4096);
    const gemmsmith_context context{.size = sizeof(context), .stream = stand_in::create_stream(1)};
    stand_in::begin_capture(context.stream);
    ASSERT_EQ(gemmsmith_tf32_hc_prenorm_gemm(&a, &b, &d, &sqr_sum, nullptr, &context), GEMMSMITH_OK)
        << gemmsmith_last_error();
    EXPECT_TRUE(stand_in::end_capture(context.stream));

    ASSERT_EQ(stand_in::record().launches.size(), 1);
    const stand_in::Launch& launch = stand_in::record().launches[0];
    EXPECT_TRUE(launch.kernel.starts_with("tf32_hc_prenorm_gemm"));
    EXPECT_EQ(launch.stream, context.stream);
    PrenormParams params{.split_runs = {0, 1}};
    ASSERT_EQ(launch.parameters.size(), sizeof(params));
    std::memcpy(&params, launch.parameters.data(), sizeof(params));
    EXPECT_EQ(launch.cluster, params.grid.cluster);
    EXPECT_EQ(launch.ctas, params.grid.clusters * params.grid.cluster);
    EXPECT_GE(params.grid.k_per_cta * params.grid.cluster, 7168);
    EXPECT_TRUE(params.a.has_vectors);
    EXPECT_FALSE(params.b.has_vectors);
    EXPECT_EQ(params.squares.column_stride, sizeof(float));
}

}  // namespace
}  // namespace gemmsmith::test
