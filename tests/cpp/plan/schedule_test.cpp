// Walks the schedules that the kernels run, for the plans that the planner makes.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <cstdlib>
#include <map>
#include <set>
#include <vector>

#include "backends/sm90/plan.h"
#include "launch/fields.h"
#include "support.h"

namespace gemmsmith::testing {
namespace {

// The tiles of all CTAs. Fails unless the CTAs of a cluster can stay in step.
template <typename MakeSchedule>
std::vector<Tile> walk(const ScheduleShape& shape, const MakeSchedule& make_schedule) {
    std::vector<Tile> all;
    for (int cluster = 0; cluster < shape.clusters; ++cluster) {
        std::vector<std::vector<Tile>> ctas(shape.cluster_size());
        for (int rank = 0; rank < shape.cluster_size(); ++rank) {
            auto schedule = make_schedule(cluster, rank);
            for (Tile tile = schedule.next(); tile.exists(); tile = schedule.next()) {
                ctas[rank].push_back(tile);
                all.push_back(tile);
            }
            EXPECT_EQ(ctas[rank].size(), ctas[0].size());
            EXPECT_TRUE(shape.split_k == 1 || ctas[rank].size() == 1);
        }
        for (std::size_t step = 0; shape.multicast != Multicast::kNone && step < ctas[0].size(); ++step) {
            const Tile& first = ctas[0][step];
            const Tile& second = ctas[1].at(step);
            EXPECT_EQ(first.blocks, second.blocks);
            EXPECT_EQ(first.group, second.group);
            EXPECT_EQ(first.part, second.part);
            EXPECT_EQ(first.stacked, second.stacked);
            const bool shares_b = shape.multicast == Multicast::kB || first.stacked;
            EXPECT_TRUE(shares_b ? first.column == second.column
                                 : first.row == second.row && first.rows == second.rows);
        }
    }
    return all;
}

// For each (group, row) that has a result, how many (column tile, MMA subtile, block of K) were summed. Fails on a
// repeat.
using Coverage = std::map<std::pair<int, int>, int>;

Coverage coverage_of(const std::vector<Tile>& tiles, const ScheduleShape& shape) {
    std::map<std::tuple<int, int, int>, std::array<u64, 2>> summed_blocks;
    Coverage coverage;
    for (const Tile& tile : tiles) {
        EXPECT_EQ(tile.column % shape.tile_n, 0);
        EXPECT_LE(tile.rows, shape.tile_m);
        const u64 blocks = ((u64{1} << tile.blocks) - 1) << tile.first_block;
        const std::array<u64, 2> subtiles = {tile.part == Part::kSecondSubtile ? 0 : blocks,
                                             tile.part == Part::kFirstSubtile ? 0 : blocks};
        for (int row = tile.row; row < tile.row + tile.rows && tile.column < shape.n; ++row) {
            auto& summed = summed_blocks[{tile.group, row, tile.column}];
            EXPECT_EQ((summed[0] & subtiles[0]) | (summed[1] & subtiles[1]), 0);
            summed = {summed[0] | subtiles[0], summed[1] | subtiles[1]};
            coverage[{tile.group, row}] += std::popcount(subtiles[0]) + std::popcount(subtiles[1]);
        }
    }
    return coverage;
}

void add_rows(Coverage& coverage, int group, Span rows, int blocks, const ScheduleShape& shape) {
    for (int row = rows.first; row < rows.first + rows.length; ++row) {
        coverage[{group, row}] = 2 * blocks * ceil_div(shape.n, shape.tile_n);
    }
}

// Calls check(shape, random) for the planner's pick and for other candidates, at every SM limit.
template <typename Check>
void for_random_plans(Grouping grouping, const Check& check) {
    Random random(static_cast<unsigned>(grouping));
    for (int sms = 1; sms <= 144; ++sms) {
        const launch::Request request{.m = random.size(grouping == Grouping::kNone ? 1500 : 500),
                                      .n = random.size(3000),
                                      .k = random.size(4096),
                                      .grouping = grouping,
                                      .groups = grouping == Grouping::kNone ? 1 : random.size(40),
                                      .alignment = random.one_of({1, 16, 50, 128}),
                                      .sm_limit = sms};
        const std::vector<sm90::GemmPlan> plans = sm90::ranked_plans(request, gpu_with(144));
        std::vector<std::ptrdiff_t> chosen = {0, random.between(0, static_cast<int>(plans.size()) - 1)};
        const auto paired =
            std::ranges::find(plans, Multicast::kEither, [](const auto& plan) { return plan.choice.multicast; });
        if (paired != plans.end()) {
            chosen.push_back(paired - plans.begin());
        }
        for (const std::ptrdiff_t index : chosen) {
            ScheduleShape shape = plans[index].schedule;
            shape.splits_tail |=
                random.between(0, 1) == 1;  // few tilings have two MMA subtiles, but the schedules do not care
            SCOPED_TRACE(::testing::Message() << request << ", splits the tail " << shape.splits_tail << "\n"
                                              << launch::fields_text(plans[index].choice.tiling, plans[index].choice));
            check(shape, random);
        }
    }
}

int bad_value(Random& random) {
    return random.one_of({-1, -77, INT_MIN, INT_MAX, 1 << 20});
}

TEST(Schedule, DenseSumsEveryBlockOfEveryTileOnce) {
    for_random_plans(Grouping::kNone, [](const ScheduleShape& shape, Random& /*random*/) {
        Coverage expected;
        add_rows(expected, 0, {0, shape.m}, shape.k_blocks, shape);
        const auto tiles = walk(shape, [&](int cluster, int rank) { return DenseSchedule(shape, cluster, rank); });
        EXPECT_EQ(coverage_of(tiles, shape), expected);
    });
}

TEST(Schedule, TheFirstWaveIsThatOfTheDenseSchedule) {
    const auto fields = [](const Tile& tile) {
        return std::tuple(tile.row, tile.column, tile.rows, tile.first_block, tile.blocks, tile.part);
    };
    for_random_plans(Grouping::kNone, [&](ScheduleShape shape, Random& random) {
        for (const int raster_group : {shape.raster_group, random.size(kMaxRasterGroup)}) {
            shape.raster_group = raster_group;
            shape.k_blocks = random.size(1 << 24);
            const FirstWave first_wave = FirstWave::of(shape);
            for (int cta = 0; cta < shape.clusters * shape.cluster_size(); ++cta) {
                const auto [cluster, rank] = std::div(cta, shape.cluster_size());
                ASSERT_EQ(fields(first_wave.tile_of(shape, cluster, rank)),
                          fields(DenseSchedule(shape, cluster, rank).next()));
            }
        }
    });
}

TEST(Schedule, BatchesCoverEveryGemmOnce) {
    for_random_plans(Grouping::kBatch, [](const ScheduleShape& shape, Random& /*random*/) {
        Coverage expected;
        for (int group = 0; group < shape.groups; ++group) {
            add_rows(expected, group, {0, shape.m}, shape.k_blocks, shape);
        }
        const auto tiles =
            walk(shape, [&](int cluster, int rank) { return BatchSchedule<false>(shape, cluster, rank); });
        EXPECT_EQ(coverage_of(tiles, shape), expected);
    });
}

TEST(Schedule, SymmetricGemmsCoverTheLowerTriangleOnce) {
    Random random(11);
    for (int sms = 1; sms <= 144; ++sms) {
        const int m = random.size(5000);
        const launch::Request request{.m = m,
                                      .n = m,
                                      .k = 64,
                                      .a = {DType::kBF16},
                                      .b = {DType::kBF16},
                                      .grouping = Grouping::kSymmetric,
                                      .groups = random.size(5),
                                      .sm_limit = sms};
        for (const sm90::GemmPlan& plan : sm90::ranked_plans(request, gpu_with(144))) {
            const ScheduleShape& shape = plan.schedule;
            std::multiset<std::array<int, 4>> expected;
            for (int group = 0; group < shape.groups; ++group) {
                for (int row = 0; row < m; row += shape.tile_m) {
                    for (int column = 0; column <= row; column += shape.tile_n) {
                        expected.insert({group, row, column, std::min(shape.tile_m, m - row)});
                    }
                }
            }
            std::multiset<std::array<int, 4>> found;
            for (const Tile& tile :
                 walk(shape, [&](int cluster, int rank) { return BatchSchedule<true>(shape, cluster, rank); })) {
                found.insert({tile.group, tile.row, tile.column, tile.rows});
            }
            ASSERT_EQ(found, expected) << request << "\n" << launch::fields_text(plan.choice.tiling, plan.choice);
        }
    }
}

TEST(Schedule, RowIndicesMayBeAnything) {
    for_random_plans(Grouping::kRowIndices, [](const ScheduleShape& shape, Random& random) {
        std::vector<int> layout;
        while (std::ssize(layout) < shape.m) {
            const int value = random.between(0, 2) == 0 ? bad_value(random) : random.between(0, shape.groups - 1);
            layout.resize(std::min<std::size_t>(shape.m, layout.size() + random.size(300)), value);
        }
        Coverage expected;
        for (int row = 0; row < shape.m; ++row) {
            const bool padding = layout[row] < 0 || layout[row] >= shape.groups;
            EXPECT_EQ(is_padding<LoopLanes>(shape, layout.data(), row), padding);
            add_rows(expected, layout[row], {row, padding ? 0 : 1}, shape.k_blocks, shape);
        }
        const auto tiles = walk(shape, [&](int cluster, int rank) {
            return RowIndexSchedule<LoopLanes>(shape, layout.data(), cluster, rank);
        });
        EXPECT_EQ(coverage_of(tiles, shape), expected);
    });
}

TEST(Schedule, TilesThatReadTheSameWeightsAreNeighbours) {
    const ScheduleShape shape{.m = 6 * 128,
                              .n = 2 * 128,
                              .tile_m = 128,
                              .tile_n = 128,
                              .cluster_tile_columns = 2,
                              .cluster_tiles = 12,
                              .raster_group = 16,
                              .grouping = Grouping::kRowIndices,
                              .groups = 3};
    std::vector<int> layout;
    for (const int group : {2, 2, 0, 1, 1, 1}) {
        layout.resize(layout.size() + 128, group);
    }
    std::vector<int> weights;
    for (const Tile& tile :
         walk(shape, [&](int, int) { return RowIndexSchedule<LoopLanes>(shape, layout.data(), 0, 0); })) {
        weights.push_back(10 * tile.group + tile.column / 128);
    }
    EXPECT_EQ(weights, (std::vector{20, 20, 21, 21, 0, 1, 10, 10, 10, 11, 11, 11}));
}

Coverage span_coverage(const ScheduleShape& shape, const std::vector<int>& layout) {
    const auto tiles = walk(
        shape, [&](int cluster, int rank) { return RowSpanSchedule<LoopLanes>(shape, layout.data(), cluster, rank); });
    return coverage_of(tiles, shape);
}

TEST(Schedule, PartialTilesAreSpreadOverTheCtas) {
    constexpr int kGroups = 64;
    for (const int row_tiles : {2, 3, 4, 6}) {
        const launch::Request request{
            .m = 1024, .n = 8192, .k = 1024, .grouping = Grouping::kMasked, .groups = kGroups};
        const sm90::Tiling tiling{.warpgroups = 2, .width = 128};
        const ScheduleShape shape = sm90::plan_with({.tiling = tiling}, request, gpu_with(132)).value().schedule;
        const std::vector<int> layout(kGroups, (row_tiles - 1) * tiling.m() + 1);
        for (int cluster = 0; cluster < shape.clusters; ++cluster) {
            RowSpanSchedule<LoopLanes> schedule(shape, layout.data(), cluster, 0);
            double tiles = 0;
            double short_tiles = 0;
            for (Tile tile = schedule.next(); tile.exists(); tile = schedule.next()) {
                tiles += 1;
                short_tiles += tile.rows == 1 ? 1 : 0;
            }
            ASSERT_NEAR(short_tiles / tiles, 1.0 / row_tiles, 0.03) << row_tiles << " rows, CTA " << cluster;
        }
    }
}

TEST(Schedule, ClustersMulticastTheWeightsWhereAGroupHasTwoTiles) {
    ScheduleShape shape{.m = 4 * 128,
                        .n = 3 * 128,
                        .tile_m = 128,
                        .tile_n = 128,
                        .multicast = Multicast::kEither,
                        .cluster_tile_columns = 2,
                        .cluster_tiles = 8,
                        .raster_group = 16,
                        .grouping = Grouping::kMasked,
                        .groups = 2};
    const auto stacking_of = [](const std::vector<Tile>& tiles) {
        std::string text;
        for (std::size_t step = 0; step < tiles.size() / 2; ++step) {
            text += tiles[step].stacked ? 'b' : 'a';
        }
        return text;
    };
    const std::vector<int> counts = {300, 100};
    EXPECT_EQ(stacking_of(walk(
                  shape, [&](int, int rank) { return RowSpanSchedule<LoopLanes>(shape, counts.data(), 0, rank); })),
              "bbabaaa");

    shape.grouping = Grouping::kRowIndices;
    std::vector<int> indices(300, 0);
    indices.resize(384, -1);
    indices.resize(512, 1);
    EXPECT_EQ(stacking_of(walk(
                  shape, [&](int, int rank) { return RowIndexSchedule<LoopLanes>(shape, indices.data(), 0, rank); })),
              "bbabaaa");
}

TEST(Schedule, ATailWaveThatFillsHalfTheCtasIsSplit) {
    const auto longest_walk = [](int cluster_tiles) {
        const launch::Request request{.m = 128, .n = 256 * cluster_tiles, .k = 2048};
        const sm90::Tiling tiling{.warpgroups = 2, .right_parts = 2, .width = 128};
        const ScheduleShape shape = sm90::plan_with({.tiling = tiling}, request, gpu_with(132)).value().schedule;
        int most = 0;
        for (int cluster = 0; cluster < shape.clusters; ++cluster) {
            DenseSchedule schedule(shape, cluster, 0);
            int subtiles = 0;
            for (Tile tile = schedule.next(); tile.exists(); tile = schedule.next()) {
                subtiles += tile.part == Part::kWhole ? 2 : 1;
            }
            most = std::max(most, subtiles);
        }
        return most;
    };
    EXPECT_EQ(longest_walk(132), 2);
    EXPECT_EQ(longest_walk(133), 3);
    EXPECT_EQ(longest_walk(198), 3);
    EXPECT_EQ(longest_walk(199), 4);
}

TEST(Schedule, MasksAreClampedToTheCapacity) {
    for_random_plans(Grouping::kMasked, [](const ScheduleShape& shape, Random& random) {
        std::vector<int> layout;
        Coverage expected;
        for (int group = 0; group < shape.groups; ++group) {
            layout.push_back(random.between(0, 9) == 0 ? bad_value(random) : random.size(shape.m + 1) - 1);
            add_rows(expected, group, {0, std::clamp(layout.back(), 0, shape.m)}, shape.k_blocks, shape);
        }
        EXPECT_EQ(span_coverage(shape, layout), expected);
    });
}

TEST(Schedule, EndOffsetsGiveGroupsAndGaps) {
    for_random_plans(Grouping::kRowEnds, [](const ScheduleShape& shape, Random& random) {
        std::vector<int> layout;
        std::vector<bool> gap(shape.m);
        Coverage expected;
        int start = 0;
        for (int group = 0; group < shape.groups; ++group) {
            layout.push_back(std::min(shape.m, start + random.size(200) - 1));
            add_rows(expected, group, {start, layout.back() - start}, shape.k_blocks, shape);
            start = std::min(shape.m, round_up(layout.back(), shape.alignment));
            std::fill(gap.begin() + layout.back(), gap.begin() + start, true);
        }
        EXPECT_EQ(span_coverage(shape, layout), expected);
        for (int row = 0; row < shape.m; ++row) {
            EXPECT_EQ(is_padding<LoopLanes>(shape, layout.data(), row), gap[row]);
        }

        layout[random.between(0, shape.groups - 1)] = bad_value(random);
        for (const auto& [place, blocks] : span_coverage(shape, layout)) {
            EXPECT_TRUE(place.second >= 0 && place.second < shape.m);
        }
    });
}

std::vector<KGroup> k_table(const KLayout& layout) {
    std::vector<KGroup> table(layout.groups);
    for (int group = 0; group < layout.groups; ++group) {
        table[group].span = k_span_of<LoopLanes>(layout, group);
    }
    return table;
}

TEST(Schedule, GroupsAlongKFollowEachOther) {
    for_random_plans(Grouping::kKLengths, [](const ScheduleShape& shape, Random& random) {
        std::vector<int> lengths(shape.groups);
        std::ranges::generate(lengths, [&] { return random.size(129) - 1 + 128 * (random.between(0, 5) / 5); });
        const auto table = k_table({lengths.data(), Grouping::kKLengths, shape.groups, 1, 1 << 20, 1 << 10});
        Coverage expected;
        KSpan next;
        for (int group = 0; group < shape.groups; ++group) {
            const KSpan& span = table[group].span;
            EXPECT_EQ(std::tie(span.first, span.length, span.first_block),
                      std::tie(next.first, lengths[group], next.first_block));
            next.first += span.length;
            next.first_block += ceil_div(span.length, 128);
            add_rows(expected, group, {0, shape.m}, ceil_div(span.length, 128), shape);
        }
        const auto tiles = walk(shape, [&](int cluster, int rank) {
            return KGroupSchedule<LoopLanes>(shape, table.data(), 128, false, cluster, rank);
        });
        EXPECT_EQ(coverage_of(tiles, shape), expected);
    });
}

TEST(Schedule, BadLayoutsAlongKStayInsideTheTensors) {
    Random random(7);
    for (int trial = 0; trial < 2000; ++trial) {
        std::vector<int> values(random.size(20));
        std::ranges::generate(values,
                              [&] { return random.between(0, 3) == 0 ? bad_value(random) : random.size(3000); });
        const KLayout layout{.values = values.data(),
                             .grouping = random.one_of({Grouping::kKLengths, Grouping::kKEnds}),
                             .groups = static_cast<int>(values.size()),
                             .alignment = random.size(256),
                             .k = random.size(8000),
                             .blocks = random.size(80)};
        for (const KGroup& group : k_table(layout)) {
            const KSpan& span = group.span;
            EXPECT_TRUE(span.first >= 0 && span.first_block >= 0 && span.length >= 0 && span.length <= span.pitch);
            EXPECT_LE(span.first + span.pitch, layout.k);
            EXPECT_LE(span.first_block + ceil_div(span.length, 128), layout.blocks);
        }
    }
}

TEST(Schedule, ReachesTheLastTileOfTheLargestGemms) {
    const int longest = static_cast<int>(kMaxExtent);
    for (const auto& [m, n] : {std::pair{longest, 128}, {128, longest}, {1 << 19, 1 << 19}, {longest, 1}}) {
        for (const sm90::GemmPlan& plan : sm90::ranked_plans({.m = m, .n = n, .k = longest}, gpu_with(132))) {
            const ScheduleShape& shape = plan.schedule;
            const int split_tiles = shape.splits_tail ? static_cast<int>(shape.cluster_tiles) % shape.clusters : 0;
            const Tile last = DenseSchedule(shape, static_cast<int>(shape.cluster_tiles) + split_tiles - 1, 0).next();
            EXPECT_LT(last.row, m);
            EXPECT_LE(m - last.row, shape.cluster_tile_m());
            EXPECT_TRUE(last.column == 0 || n - last.column <= shape.cluster_tile_n());
        }
    }
}

}  // namespace
}  // namespace gemmsmith::testing
