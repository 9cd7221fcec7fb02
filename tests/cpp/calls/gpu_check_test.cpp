// GEMMSMITH_CHECK on GPU problems, against the stand-in driver, whose device memory is host memory.
#include "backends/cpu/gemm.h"
#include "core/error.h"
#include "dispatch/verify/checked_run.h"
#include "tests/cpp/calls/grouped_case.h"
#include "tests/cpp/runtime/stand_in/stand_in.h"
#include "tests/cpp/runtime/support.h"

namespace gemmsmith::test {
namespace {

void run_on_second_gpu(const GroupedCase& random_case, void* stream, const ops::Backend& backend) {
    GemmProblem problem = random_case.describe();
    problem.device = {.kind = Device::Kind::kCuda, .ordinal = 1};
    ops::run_checked(problem, {.stream = stream}, {}, ops::CheckLevel::kResults, backend);
}

ISOLATED_TEST(GpuCheck, ReadsThroughTheDriver) {
    void* stream = stand_in::create_stream(1);
    const GroupedCase random_case(Grouping::kRowIndices, 0);
    expect_error(ErrorKind::kInternal, {"test_gemm: ", "nan in d at row"}, [&] {
        run_on_second_gpu(random_case, stream, [](const GemmProblem& /*problem*/, const CallContext& /*context*/) {});
    });
    run_on_second_gpu(random_case, stream,
                      [](const GemmProblem& problem, const CallContext& /*context*/) { cpu::run_gemm(problem); });
    EXPECT_GT(stand_in::record().calls["cuStreamSynchronize"], 0);
    EXPECT_EQ(stand_in::thread_device(), -1);
}

ISOLATED_TEST(GpuCheck, StandsAsideDuringCapture) {
    void* stream = stand_in::create_stream(1);
    GroupedCase random_case(Grouping::kMasked, 0);
    random_case.layout[0] = -5;
    int launches = 0;
    const auto run = [&] {
        run_on_second_gpu(random_case, stream,
                          [&](const GemmProblem& /*problem*/, const CallContext& /*context*/) { ++launches; });
    };
    stand_in::begin_capture(stream);
    run();
    EXPECT_TRUE(stand_in::end_capture(stream));
    expect_error(ErrorKind::kInvalidArgument, {"masked_m[0] is -5"}, run);
    EXPECT_EQ(launches, 1);
}

}  // namespace
}  // namespace gemmsmith::test
