// The planner for prepacked weights.
#include <gtest/gtest.h>

#include "backends/sm90/packed/plan.h"
#include "tests/cpp/plan/support.h"

namespace gemmsmith::testing {
namespace {

using launch::Request;

// The expected number of tiles is a fraction, which here ends just past a whole wave.
TEST(PackedPlanner, EstimatesATinyTailWave) {
    const Request request{.m = 313,
                          .n = 5888,
                          .k = 2048,
                          .b = kPrepackedMxFp4,
                          .grouping = Grouping::kRowEnds,
                          .groups = 72,
                          .expected_rows = 5};
    const auto plans = sm90::packed::ranked_plans(request, launch::known_gpu("h200"));
    ASSERT_FALSE(plans.empty());
    for (const auto& plan : plans) {
        EXPECT_GT(plan.estimated_us, 0);
    }
}

// 80 clusters of three are two more than fit two to an SM, so some SMs would get three.
TEST(PackedPlanner, CountsTheSmsThatClustersCanUse) {
    const Request request{.m = 2, .n = 5120, .k = 25600, .b = kPrepackedMxFp4};
    EXPECT_GT(sm90::packed::ranked_plans(request, launch::known_gpu("h200")).front().choice.split_k, 3);
}

}  // namespace
}  // namespace gemmsmith::testing
