// What must hold of the plans of GEMMs that do a small kernel's work too, of the tile counter, and of stream-K.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>

#include "backends/sm90/backend.h"
#include "backends/sm90/plan.h"
#include "kernels/common/schedule/stream_k.h"
#include "launch/fields.h"
#include "tests/cpp/plan/support.h"

namespace gemmsmith::sm90 {
namespace {

using launch::Request;
using testing::Random;

Request slots_request(Grouping grouping, int tokens, int top_k, int experts, int n, int k) {
    const bool sums = grouping == Grouping::kSummedSlots;
    return {.m = sums ? tokens : tokens * top_k,
            .n = n,
            .k = k,
            .prologue = sums ? PrologueKind::kGate : PrologueKind::kQuantizeBF16,
            .grouping = grouping,
            .groups = experts,
            .top_k = top_k,
            .expert_numbers = experts};
}

Request random_request(Random& random) {
    const int n = random.size(1 << 20);
    const int k = kPrologueLaneElements * random.size(1 << 14);
    Request request{.m = random.size(8),
                    .n = n,
                    .k = k,
                    .prologue = random.one_of({PrologueKind::kQuantizeBF16, PrologueKind::kGate}),
                    .store = random.one_of({Store::kVectors, Store::kElements, Store::kVectorsWithC})};
    if (random.between(0, 1) == 1) {
        request = slots_request(random.one_of({Grouping::kSlots, Grouping::kSummedSlots}), random.size(1000),
                                random.size(kMostSlotsOfToken), random.size(8192), n, k);
    }
    request.deterministic = random.between(0, 3) == 0;
    request.constant_weights = random.between(0, 1) == 1;
    return request;
}

TEST(Prologues, FitSharedMemoryAndComeFromTheServingCatalogue) {
    const std::vector<GemmConfig> serving = gemm_kernels(true);
    Random random(1);
    int count = 0;
    for (int index = 0; index < 400 && !HasFailure(); ++index) {
        const Gpu gpu = testing::gpu_with(random.between(1, 144));
        const Request request = random_request(random);
        SCOPED_TRACE(concat(gpu.sms, " SMs, ", request));
        for (const GemmPlan& plan : ranked_plans(request, gpu)) {
            const int slots = request.grouping == Grouping::kSummedSlots ? request.top_k : 1;
            const int blocks = has_slots(request.grouping) ? ceil_div(slots, plan.choice.split_k) * request.k_blocks()
                                                           : ceil_div(request.k_blocks(), plan.choice.split_k);
            EXPECT_EQ(plan.resident_a.blocks, blocks);
            EXPECT_GE(plan.resident_a.pitch, has_slots(request.grouping) ? 1 : request.m);
            EXPECT_EQ(plan.layout.resident_a + plan.resident_a.bytes(plan.config.tiling), plan.launch.shared_bytes);
            EXPECT_LE(plan.launch.shared_bytes, shared_budget(plan.choice.ctas_per_sm, gpu));
            EXPECT_EQ(std::ranges::count(serving, plan.config), 1);
            EXPECT_TRUE(std::isfinite(plan.estimated_us));
            ++count;
        }
    }
    EXPECT_GT(count, 500);
}

TEST(Prologues, SplitKAsThePlainGemmDoes) {
    const Gpu gpu = launch::known_gpu("h200");
    Random random(2);
    std::set<int> splits;
    for (int index = 0; index < 200; ++index) {
        Request request{.m = random.size(8), .n = 64 * random.size(256), .k = 128 * random.size(64)};
        const int split_k = ranked_plans(request, gpu).front().choice.split_k;
        request.prologue = PrologueKind::kQuantizeBF16;
        for (const GemmPlan& plan : ranked_plans(request, gpu)) {
            EXPECT_EQ(plan.choice.split_k, split_k) << request;
            splits.insert(split_k);
        }
    }
    EXPECT_GT(splits.size(), 2);
}

TEST(Prologues, AreChosenOnlyForFewRows) {
    const Gpu gpu = launch::known_gpu("h200");
    const auto fuses = [&](int m) {
        return kBackend.gains_by_fusing({.m = m, .n = 7168, .k = 2048, .prologue = PrologueKind::kQuantizeBF16}, gpu);
    };
    EXPECT_TRUE(fuses(1));
    EXPECT_FALSE(fuses(8));
}

TEST(Slots, ShareSmsWhereThatSavesAWave) {
    const Gpu gpu = launch::known_gpu("h200");
    for (const auto& [tokens, ctas_per_sm] : {std::pair{2, 2}, {3, 3}, {5, 4}}) {
        const GemmPlan plan = ranked_plans(slots_request(Grouping::kSlots, tokens, 8, 128, 768, 2048), gpu).front();
        EXPECT_EQ(plan.choice.ctas_per_sm, ctas_per_sm);
        EXPECT_LE(plan.launch.ctas, ctas_per_sm * gpu.sms);
    }
}

TEST(Slots, AreChosenWhileFewShareAnExpertAndNoSmIsReserved) {
    const Gpu gpu = launch::known_gpu("h200");
    Request request = slots_request(Grouping::kSlots, 4, 8, 128, 1536, 2048);
    EXPECT_TRUE(kBackend.gains_by_fusing(request, gpu));
    request.sm_limit = 100;
    EXPECT_FALSE(kBackend.gains_by_fusing(request, gpu));
    EXPECT_FALSE(kBackend.gains_by_fusing(slots_request(Grouping::kSlots, 64, 8, 128, 1536, 2048), gpu));
}

TEST(Divisor, IsExactForEveryBlockThatFitsSharedMemory) {
    constexpr int kMostBlocks = 2048;
    for (int divisor = 1; divisor <= kMostBlocks; ++divisor) {
        for (int dividend = 0; dividend <= kMostBlocks; dividend += divisor) {
            ASSERT_EQ(Divisor::of(divisor).divide(dividend), dividend / divisor);
            ASSERT_EQ(Divisor::of(divisor).divide(dividend + divisor - 1), dividend / divisor);
        }
    }
}

struct SharedCounter {
    u32* taken;

    static bool is_used() { return true; }
    [[nodiscard]] u32 take() const { return (*taken)++; }
};

TEST(Counter, GivesEachTileToOneClusterInAnyOrder) {
    Random random(3);
    for (int index = 0; index < 100; ++index) {
        const Request request{.m = random.size(3000), .n = random.size(3000), .k = 512, .sm_limit = random.size(20)};
        ScheduleShape shape =
            plan_with({.tiling = {.warpgroups = 2, .width = 128}}, request, testing::gpu_with(132)).value().schedule;
        shape.splits_tail = random.between(0, 1) == 1;
        u32 taken = 0;
        std::vector<DenseSchedule<SharedCounter>> schedules;
        std::vector<int> running;
        for (int cluster = 0; cluster < shape.clusters; ++cluster) {
            schedules.emplace_back(shape, cluster, 0, SharedCounter{&taken});
            running.push_back(cluster);
        }
        std::set<std::tuple<int, int, Part>> subtiles;
        while (!running.empty()) {
            const int cluster = running[random.between(0, static_cast<int>(running.size()) - 1)];
            const Tile tile = schedules[cluster].next();
            if (!tile.exists()) {
                std::erase(running, cluster);
                continue;
            }
            for (const Part part : {Part::kFirstSubtile, Part::kSecondSubtile}) {
                if (tile.part == part || tile.part == Part::kWhole) {
                    EXPECT_TRUE(subtiles.emplace(tile.row, tile.column, part).second);
                }
            }
        }
        EXPECT_EQ(subtiles.size(), 2 * shape.cluster_tiles) << request;
    }
}

// Runs the clusters side by side, a block of K at a time. Returns when each ends, and checks that they cover every
// block.
std::vector<int> end_times_of_stream_k(const ScheduleShape& shape, auto counter) {
    std::vector<StreamKSchedule<decltype(counter)>> schedules;
    std::set<std::pair<int, int>> running;  // when a cluster is next free, and its number
    for (int cluster = 0; cluster < shape.clusters; ++cluster) {
        schedules.emplace_back(shape, cluster, 0, counter);
        running.emplace(0, cluster);
    }
    std::set<std::tuple<int, int, int>> blocks;
    std::map<int, std::pair<int, int>> cut_tiles;
    std::vector<int> ends;
    while (!running.empty()) {
        const auto [time, cluster] = running.extract(running.begin()).value();
        const Tile tile = schedules[cluster].next();
        if (!tile.exists()) {
            ends.push_back(time);
            continue;
        }
        EXPECT_GT(tile.blocks, 0);
        for (int block = tile.first_block; block < tile.first_block + tile.blocks; ++block) {
            EXPECT_TRUE(block < shape.k_blocks && blocks.emplace(tile.row, tile.column, block).second);
        }
        if (const std::pair place(tile.row, tile.column); tile.part != Part::kWhole) {
            EXPECT_EQ(cut_tiles.emplace(tile.cut, place).first->second, place);
        }
        running.emplace(time + tile.blocks, cluster);
    }
    EXPECT_EQ(blocks.size(), shape.cluster_tiles * shape.k_blocks);
    EXPECT_EQ(cut_tiles.size(), shape.clusters);
    return ends;
}

TEST(StreamK, CoversEveryBlockOnceAndEndsEvenly) {
    const Tiling tiling{.warpgroups = 2, .width = 128, .overlaps_epilogue = true, .streams_k = true};
    Random random(4);
    int planned = 0;
    for (int index = 0; index < 100; ++index) {
        const Request request{.m = random.between(1, 1500),
                              .n = random.between(1, 1500),
                              .k = random.between(1, 6000),
                              .sm_limit = random.between(2, 20)};
        const auto plan = plan_with({.tiling = tiling}, request, testing::gpu_with(132));
        if (!plan) {
            continue;
        }
        ++planned;
        u32 taken = 0;
        for (const auto& ends : {end_times_of_stream_k(plan->schedule, NoCounter{}),
                                 end_times_of_stream_k(plan->schedule, SharedCounter{&taken})}) {
            EXPECT_LE(ends.back() - ends.front(), 2) << request;
        }
    }
    EXPECT_GT(planned, 10);
}

}  // namespace
}  // namespace gemmsmith::sm90
