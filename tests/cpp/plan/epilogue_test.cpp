// The activations, and how the GEMM kernels take scales that span K.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "backends/generic/gemm_params.h"
#include "backends/sm90/plan.h"
#include "kernels/portable/gemm/config.h"

namespace gemmsmith {
namespace {

constexpr OperandFormat kPerTensor{.scale = ScaleType::kFP32, .block_rows = kWholeExtent, .block_k = kWholeExtent};

double exactly(Activation activation, double x) {
    switch (activation) {
        case Activation::kGelu:
            return x * std::erfc(-x / std::numbers::sqrt2) / 2;
        case Activation::kGeluTanh:
            return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
        case Activation::kSilu:
            return x / (1 + std::exp(-x));
        case Activation::kRelu:
            return std::max(x, 0.0);
        default:
            return std::max(x, 0.0) * x;
    }
}

TEST(Activation, IsWithinTwoFp32Roundings) {
    for (const Activation activation : kActivations) {
        for (int step = -70000; step < 30000; ++step) {
            const float magnitude = std::exp2(static_cast<float>(step) / 4096);
            for (const float x : {-magnitude, magnitude}) {
                const double expected = exactly(activation, x);
                ASSERT_NEAR(activate(activation, x), expected, 0x1p-22 * std::max<double>(magnitude, expected))
                    << name_of(activation) << " of " << x;
            }
        }
    }
}

TEST(Activation, GeluKeepsItsSmallNegativeResults) {
    for (int step = 1; step <= 5500; ++step) {
        const float x = static_cast<float>(step) / -1000;
        ASSERT_NEAR(activate(Activation::kGelu, x) / exactly(Activation::kGelu, x), 1, 4e-4) << x;
    }
}

TEST(Activation, KeepsNanAndSaturates) {
    for (const Activation activation : kActivations) {
        SCOPED_TRACE(name_of(activation));
        EXPECT_TRUE(std::isnan(activate(activation, NAN)));
        EXPECT_EQ(activate(activation, INFINITY), INFINITY);
        EXPECT_EQ(activate(activation, 0), 0);
        for (int exponent = 8; exponent < 128; ++exponent) {
            const float x = std::ldexp(1.0F, exponent);
            EXPECT_EQ(activate(activation, -x), 0) << x;
            EXPECT_EQ(activate(activation, x), activation == Activation::kRelu2 ? x * x : x) << x;
        }
    }
}

TEST(SpanningScales, HaveZeroStrides) {
    const Matrix scales{.row_stride = 3, .column_stride = 5, .group_stride = 7};
    const auto strides = [&](const OperandFormat& format, int matrices) {
        const MatrixView view = generic::scale_view({.scales = scales, .format = format}, matrices);
        return std::vector<i64>{view.row_stride, view.column_stride, view.group_stride};
    };
    EXPECT_EQ(strides(kFp8Blocks, 1), (std::vector<i64>{12, 20, 0}));
    EXPECT_EQ(strides(kFp8Channels, 2), (std::vector<i64>{12, 0, 28}));
    EXPECT_EQ(strides(kPerTensor, 2), (std::vector<i64>{0, 0, 28}));
}

TEST(SpanningScales, NeedANewKernelOnlyForHoppersColumnScale) {
    EXPECT_EQ((sm90::GemmConfig{.a = kFp8Channels, .b = kPerTensor}.canonical()), sm90::GemmConfig{});
    EXPECT_EQ((portable::PortableConfig{.a = kPerTensor, .b = kFp8Channels}.canonical()), portable::PortableConfig{});

    const sm90::GemmConfig per_channel = sm90::GemmConfig{.a = kFp8Channels, .b = kFp8Channels}.canonical();
    EXPECT_TRUE(per_channel.has_column_scale());
    // A column scale leaves no registers for stream-K.
    auto tilings = sm90::tilings_for({});
    EXPECT_GT(std::erase_if(tilings, [](const sm90::Tiling& tiling) { return tiling.streams_k; }), 0U);
    EXPECT_EQ(sm90::tilings_for(per_channel), tilings);
}

TEST(Catalogue, HoldsActivationsAndColumnScalesButDoesNotServeThem) {
    EXPECT_TRUE(std::ranges::none_of(sm90::gemm_kernels(true), &sm90::GemmConfig::always_applies_epilogue));

    const std::vector<sm90::GemmConfig> kernels = sm90::gemm_kernels(false);
    for (sm90::GemmConfig config : {sm90::GemmConfig{.b = kFp8Channels, .schedule = sm90::Schedule::kRowGroups},
                                    sm90::GemmConfig{.b = kFp8Channels, .epilogue = {.activation = Activation::kSilu}},
                                    sm90::GemmConfig{.b = kMxFp4, .epilogue = {.activation = Activation::kGelu}}}) {
        config.tiling = sm90::tilings_for(config).at(0);
        EXPECT_EQ(std::ranges::count(kernels, config), 1);
    }
}

}  // namespace
}  // namespace gemmsmith
