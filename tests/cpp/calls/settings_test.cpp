#include "ops/settings.h"

#include <gtest/gtest.h>

#include "core/settings.h"
#include "tests/cpp/calls/refusal.h"

namespace gemmsmith {
namespace {

TEST(Settings, SmLimitReadsBackAndZeroLiftsIt) {
    const int all = ops::get_num_sms();
    EXPECT_GE(all, 1);
    ops::set_num_sms(3);
    EXPECT_TRUE(refuses([] { ops::set_num_sms(-1); }, {"set_num_sms", "-1"}));
    EXPECT_TRUE(refuses([] { ops::set_num_sms(std::int64_t{1} << 32); }, {"4294967296"}));
    EXPECT_EQ(ops::get_num_sms(), 3);
    ops::set_num_sms(0);
    EXPECT_EQ(ops::get_num_sms(), all);
}

TEST(Settings, ZeroThrottleMeansNone) {
    ops::set_tc_util(40);
    EXPECT_TRUE(refuses([] { ops::set_tc_util(101); }, {"101", "from 0 to 100"}));
    EXPECT_EQ(settings.tensor_core_percent, 40);
    ops::set_tc_util(0);
    EXPECT_EQ(settings.tensor_core_percent, 100);
}

TEST(Settings, TileMultiplesChangeTogetherOrNotAtAll) {
    ops::set_block_size_multiple_of(8, 16);
    EXPECT_TRUE(refuses([] { ops::set_block_size_multiple_of(64, 0); }, {"for n is 0"}));
    EXPECT_EQ(settings.tile_multiple_m, 8);
    EXPECT_EQ(settings.tile_multiple_n, 16);
    ops::set_block_size_multiple_of(1, 1);
}

TEST(Settings, AlignmentLeavesTheRecommendationAlone) {
    ops::set_mk_alignment_for_contiguous_layout(48);
    EXPECT_TRUE(refuses([] { ops::set_mk_alignment_for_contiguous_layout(0); }, {"alignment is 0"}));
    EXPECT_EQ(settings.contiguous_alignment, 48);
    EXPECT_EQ(ops::get_theoretical_mk_alignment_for_contiguous_layout(std::nullopt), 128);
    ops::set_mk_alignment_for_contiguous_layout(128);
}

}  // namespace
}  // namespace gemmsmith
