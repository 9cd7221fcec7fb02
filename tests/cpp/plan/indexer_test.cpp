// The indexer's planner, and the schedule that its kernels walk.
#include "backends/sm90/indexer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <set>
#include <vector>

#include "backends/portable/indexer.h"
#include "kernels/common/indexer/schedule.h"
#include "launch/fields.h"
#include "support.h"

namespace gemmsmith::testing {
namespace {

using sm90::IndexerConfig;
using sm90::KeySource;

struct PlainLoad {
    int operator()(const int& from) const { return from; }
};

constexpr int kCtaQueries = 4;
using Items = ItemList<PlainLoad>;

// For each query and key, how many segments have it in a tile.
std::vector<std::vector<int>> visits_of(const Windows& windows, int ctas) {
    const Items items(windows, kCtaQueries);
    const i64 total = items.cost_of(0, items.size());
    const i64 share = total / ctas + 1;
    const auto position = [&](int cta) {
        return share * cta < total ? items.position_after(0, items.size(), share * cta) : items.end();
    };
    std::vector visits(static_cast<std::size_t>(windows.requests) * windows.tokens, std::vector<int>(windows.keys));
    for (int cta = 0; cta < ctas; ++cta) {
        i64 tiles = 0;
        items.for_each_segment(position(cta), position(cta + 1), [&](const Item& segment) {
            tiles += segment.tiles;
            EXPECT_LT(segment.first_key + (segment.tiles - 1) * kTileKeys, segment.end_key);
            const int end_key = std::min(segment.end_key, segment.first_key + segment.tiles * kTileKeys);
            for (int token = segment.first_token; token < std::min(segment.first_token + kCtaQueries, windows.tokens);
                 ++token) {
                for (int key = segment.first_key; key < end_key; ++key) {
                    ++visits.at(segment.request * windows.tokens + token).at(key);
                }
            }
        });
        EXPECT_LE(tiles, share);
    }
    return visits;
}

TEST(IndexerSchedule, VisitsEveryKeyOfEveryWindowOnceWhateverTheBounds) {
    Random random(1);
    for (int ctas = 1; ctas <= 144; ++ctas) {
        const bool paged = ctas % 2 == 0;
        Windows windows{.start_stride = 1,
                        .end_token_stride = 1,
                        .requests = paged ? random.size(20) : 1,
                        .tokens = random.size(paged ? 9 : 60),
                        .keys = random.size(2000),
                        .causal = ctas % 4 == 0};
        windows.end_request_stride = windows.tokens;
        windows.longest = random.one_of({windows.keys, random.size(windows.keys)});
        const auto bound = [&] {
            return random.one_of(
                {0, random.size(2100), random.between(0, windows.keys), random.one_of({-1, INT_MIN, INT_MAX})});
        };
        std::vector<int> starts(windows.tokens);
        std::vector<int> ends(static_cast<std::size_t>(windows.requests) * windows.tokens);
        std::ranges::generate(starts, bound);
        std::ranges::generate(ends, bound);
        windows.starts = paged ? nullptr : starts.data();
        windows.ends = ends.data();

        const auto visits = visits_of(windows, ctas);
        for (int query = 0; query < std::ssize(visits); ++query) {
            const Span window = window_of(windows, query / windows.tokens, query % windows.tokens, PlainLoad{});
            const auto first = visits[query].begin() + window.first;
            ASSERT_EQ(std::count(first, first + window.length, 1), window.length) << ctas << " ctas, query " << query;
        }
    }
}

TEST(IndexerPlanner, EveryRequestGetsAKernelOfTheCatalogueThatHoldsItsHeads) {
    const std::vector<IndexerConfig> catalogue = sm90::indexer_catalogue(false);
    Random random(2);
    for (int round = 0; round < 2000; ++round) {
        const sm90::IndexerRequest request{
            .source = random.one_of({KeySource::kFlat, KeySource::kPages, KeySource::kSmallPages}),
            .logits = random.one_of({DType::kFP32, DType::kBF16}),
            .heads = random.between(1, kMaxHeads),
            .head_size = kHeadSizeStep * random.between(1, kMaxHeadSize / kHeadSizeStep),
            .tokens = random.size(40)};
        const IndexerConfig config = sm90::indexer_config(request);
        SCOPED_TRACE(launch::fields_text(config));
        ASSERT_NE(std::ranges::find(catalogue, config), catalogue.end());
        ASSERT_GE(32 * config.steps, request.head_size);

        std::set<int> heads;
        for (int quad = 0; quad < config.tiling.lanes; ++quad) {
            for (int index = 0; index < config.lane_heads; ++index) {
                heads.insert(config.tiling.head_of(quad, index));
            }
        }
        ASSERT_EQ(std::ssize(heads), *heads.rbegin() + 1);
        ASSERT_GE(std::ssize(heads), request.heads);
    }
}

TEST(IndexerPlanner, EveryKernelFitsOnAnSm) {
    const Gpu gpu = gpu_with(132);
    for (const IndexerConfig& config : sm90::indexer_catalogue(false)) {
        SCOPED_TRACE(launch::fields_text(config));
        const sm90::IndexerTiling& tiling = config.tiling;
        const sm90::IndexerBuffering buffering(config);
        ASSERT_LE(buffering.bytes * tiling.max_ctas_per_sm, gpu.shared_bytes_per_cta);
        ASSERT_GE(buffering.stages, 2 * tiling.key_splits());
        const auto [entry, producer, consumer] = tiling.registers();
        ASSERT_LE(producer + tiling.warpgroups * consumer, (tiling.warpgroups + 1) * entry);
        ASSERT_LT(config.lane_heads + config.columns() / 2, consumer);
    }
}

TEST(IndexerPlanner, EveryPortablePlanFitsOnAnSm) {
    Random random(3);
    for (int round = 0; round < 4000; ++round) {
        const bool fp4 = round % 4 == 0;
        const bool mx = round % 4 < 2;
        const IndexerProblem problem{
            .heads = random.one_of({kMaxHeads, random.between(1, kMaxHeads)}),
            .head_size = mx ? kMxScaleBlock * random.between(1, 4) : kHeadSizeStep * random.between(1, 16),
            .windows = {.tokens = random.size(40)},
            .queries = {.dtype = fp4 ? DType::kE2M1 : DType::kE4M3},
            .query_scales = {.data = mx ? &random : nullptr},
            .sparse = {.block_size = mx ? random.one_of({0, 8, 16}) : 0}};
        const int shared_bytes = 1024 * random.one_of({99, 163, 227});
        const auto [config, layout, max_ctas_per_sm] =
            portable::plan_indexer(problem, random.one_of({80, 89}), shared_bytes);
        ASSERT_GE(config.head_size, problem.head_size);
        ASSERT_LE(layout.queries, portable::IndexerLayout::kMaxQueries);
        ASSERT_LE(layout.bytes * max_ctas_per_sm + 1024 * (max_ctas_per_sm - 1), shared_bytes);
    }
}

}  // namespace
}  // namespace gemmsmith::testing
