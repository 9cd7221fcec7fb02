// The indexer's launches, against the stand-in driver.
#include <cstring>

#include "backends/sm90/indexer.h"
#include "core/settings.h"
#include "kernels/common/indexer/params.h"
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

NVRTC_TEST(IndexerEngine, OnlyPagesThatTheCopyEngineCanAddressGetAMap) {
    engine::run_indexer(paged_problem(24, 48), {});
    ASSERT_EQ(record().maps.size(), 2);
    EXPECT_EQ(record().maps[1].box, (std::vector<std::uint32_t>{64, 8, 1}));
    engine::run_indexer(paged_problem(3, 48), {});
    EXPECT_EQ(record().maps.size(), 3);
    ASSERT_EQ(record().launches.size(), 2);
    EXPECT_NE(record().launches[0].kernel, record().launches[1].kernel);
}

NVRTC_TEST(IndexerEngine, TheGridFollowsTheCardAndTheSmLimit) {
    for (const auto& [limit, blocks] : {std::pair{0, 114}, {7, 7}, {132, 114}}) {
        settings.sm_limit = limit;
        engine::run_indexer(paged_problem(24, 48), {});
        const stand_in::Launch& launch = record().launches.back();
        IndexerParams params{};
        ASSERT_EQ(launch.parameters.size(), sizeof(params));
        std::memcpy(&params, launch.parameters.data(), sizeof(params));
        EXPECT_EQ(launch.blocks, blocks);
        EXPECT_EQ(params.pdl_trigger, blocks == 114);
    }
}

}  // namespace
}  // namespace gemmsmith::test
