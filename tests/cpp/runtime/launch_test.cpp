// Launching, and the indexer's launches, against the stand-in driver.
#include <cstring>

#include "core/settings.h"
#include "dispatch/indexer.h"
#include "kernels/sm90/indexer/config.h"
#include "launch/launch.h"
#include "stand_in/stand_in.h"
#include "support.h"

namespace gemmsmith::test {
namespace {

using stand_in::record;

// Its tensors have addresses but no memory, since the stand-in runs nothing.
IndexerProblem paged_problem(int page_size, int head_size) {
    auto* const somewhere = reinterpret_cast<int*>(std::uintptr_t{1} << 40);
    constexpr int kHeads = 20;
    return {.device = {.kind = Device::Kind::kCuda, .ordinal = 1},
            .heads = kHeads,
            .head_size = head_size,
            .windows = {.ends = somewhere, .requests = 5, .tokens = 2, .keys = 960, .longest = 960},
            .queries = {somewhere, DType::kE4M3, head_size, 1, std::int64_t{kHeads} * head_size},
            .weights = {somewhere, DType::kFP32, kHeads, 1},
            .keys = Pages{somewhere, std::int64_t{page_size} * (head_size + 4), 70, page_size, {somewhere}},
            .logits = {somewhere, DType::kFP32, 1024, 1},
            .columns = 960};
}

ISOLATED_TEST(IndexerLaunch, OnlyPagesThatTheTmaCanAddressGetAMap) {
    dispatch::run(paged_problem(24, 48), {});
    ASSERT_EQ(record().maps.size(), 2);
    EXPECT_EQ(record().maps[1].box, (std::vector<std::uint32_t>{64, 8, 1}));
    dispatch::run(paged_problem(3, 48), {});
    EXPECT_EQ(record().maps.size(), 3);
    ASSERT_EQ(record().launches.size(), 2);
    EXPECT_NE(record().launches[0].kernel, record().launches[1].kernel);
}

ISOLATED_TEST(IndexerLaunch, TheGridFollowsTheGpuAndTheSmLimit) {
    for (const auto& [limit, ctas] : {std::pair{0, 114}, {7, 7}, {132, 114}}) {
        settings.sm_limit = limit;
        dispatch::run(paged_problem(24, 48), {});
        const stand_in::Launch& launch = record().launches.back();
        sm90::IndexerParams params{};
        ASSERT_EQ(launch.parameters.size(), sizeof(params));
        std::memcpy(&params, launch.parameters.data(), sizeof(params));
        EXPECT_EQ(launch.ctas, ctas);
        EXPECT_EQ(params.pdl_trigger, ctas == 114);
    }
}

ISOLATED_TEST(IndexerLaunch, Fp4FallsBackToThePortableKernel) {
    IndexerProblem problem = paged_problem(24, 64);
    problem.queries.dtype = DType::kE2M1;
    dispatch::run(problem, {});
    ASSERT_EQ(record().launches.size(), 1);
    EXPECT_EQ(record().launches[0].kernel, "fp4_paged_mqa_logits_portable_64_as_bf16");
}

struct TinyConfig {
    bool operator==(const TinyConfig&) const = default;
};

jit::KernelSource source_of(const TinyConfig& /*config*/) {
    return tiny_kernel();
}

void launch_tiny(int threads) {
    launch::on_gpu("some_call", 0, nullptr, [&](const launch::GpuCall& call) {
        call.launch(TinyConfig{}, {.ctas = 3, .threads = threads}, TinyParameters{});
    });
}

ISOLATED_TEST(Launch, AListingLoadsNothingAndAWarmUpLaunchesNothing) {
    launch::thread_tuning().lists = true;
    launch_tiny(32);
    EXPECT_EQ(counters.loaded, 0);
    launch::thread_tuning().lists = false;
    settings.compiles_only = true;
    launch_tiny(32);
    EXPECT_EQ(counters.loaded, 1);
    EXPECT_TRUE(record().launches.empty());
    settings.compiles_only = false;
    launch_tiny(32);
    EXPECT_EQ(record().launches.size(), 1);
}

ISOLATED_TEST(Launch, AnErrorNamesTheCall) {
    expect_error(ErrorKind::kInternal, {"some_call: ", "tiny", "4096 threads"}, [] { launch_tiny(4096); });
}

ISOLATED_TEST(Launch, IsLoggedOnceWhenAllAreAskedFor) {
    const auto log_under = [](const char* level) {
        set_variable("GEMMSMITH_LOG", level);
        ::testing::internal::CaptureStderr();
        launch_tiny(32);
        launch_tiny(32);
        return ::testing::internal::GetCapturedStderr();
    };
    in_child([&] { EXPECT_EQ(log_under("1"), ""); });
    const std::string log = log_under("all");
    EXPECT_TRUE(log.starts_with("gemmsmith: some_call launches tiny")) << log;
    EXPECT_EQ(log.rfind("gemmsmith: "), 0) << log;
}

}  // namespace
}  // namespace gemmsmith::test
