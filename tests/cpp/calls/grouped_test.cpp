// Every family from its arguments to its result, and GEMMSMITH_CHECK around it.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/gemm.h"
#include "backends/cpu/matrix_io.h"
#include "backends/cpu/subproblems.h"
#include "core/settings.h"
#include "dispatch/verify/checked_run.h"
#include "tests/cpp/calls/grouped_case.h"
#include "tests/cpp/calls/refusal.h"

namespace gemmsmith {
namespace {

constexpr std::array kKinds = {Grouping::kNone,   Grouping::kRowIndices, Grouping::kRowEnds,
                               Grouping::kMasked, Grouping::kKLengths,   Grouping::kKEnds};

void for_each_case(unsigned seeds, bool reals, const std::function<void(GroupedCase&)>& body) {
    for (const Grouping kind : kKinds) {
        for (unsigned seed = 0; seed < seeds && !testing::Test::HasFailure(); ++seed) {
            SCOPED_TRACE(concat("kind ", static_cast<int>(kind), ", seed ", seed));
            GroupedCase random_case(kind, seed, reals);
            body(random_case);
        }
    }
}

void honest(const GemmProblem& problem, const CallContext& /*context*/) {
    cpu::run_gemm(problem);
}

Tensor as_tensor(const Matrix& matrix) {
    return {.data = matrix.data, .dtype = matrix.dtype, .rank = 2, .strides = {matrix.row_stride, 1}};
}

// What level 2 says of the backend, or "".
std::string complaint_about(const GemmProblem& problem, const dispatch::Runner<GemmProblem>& backend) {
    try {
        dispatch::run_checked(problem, {}, {}, CheckLevel::kResults, backend);
    } catch (const Error& error) {
        EXPECT_EQ(error.kind(), ErrorKind::kInternal) << error.what();
        return error.what();
    }
    return "";
}

TEST(Grouped, IsExactAndWritesNothingElse) {
    for_each_case(60, false, [](GroupedCase& random_case) {
        cpu::run_gemm(random_case.describe());
        EXPECT_TRUE(random_case.output() == random_case.expected_output());
    });
}

TEST(Grouped, KeepsAnyLayoutWithinTheTensors) {
    std::mt19937 random(1);
    constexpr std::array kWild = {std::numeric_limits<int>::min(), -2, 0, 1, 7, 130, 500,
                                  std::numeric_limits<int>::max()};
    for_each_case(40, false, [&](GroupedCase& random_case) {
        for (std::int32_t& entry : random_case.layout) {
            entry = random() % 2 == 0 ? entry : kWild[random() % kWild.size()];
        }
        const GemmProblem problem = random_case.describe();
        std::vector<const void*> written;
        for (const cpu::Subproblem& subproblem : cpu::subproblems_of(problem)) {
            ASSERT_TRUE(subproblem.group >= cpu::Subproblem::kPadding && subproblem.group < problem.groups.count);
            ASSERT_TRUE(subproblem.rows.first >= 0 && subproblem.rows.first + subproblem.rows.length <= problem.m);
            ASSERT_TRUE(subproblem.k.first >= 0 && subproblem.k.length >= 0 &&
                        subproblem.k.first + subproblem.k.length <= problem.k);
            if (problem.groups.scale_blocks > 0) {
                ASSERT_LE(subproblem.first_block + ceil_div(subproblem.k.length, 128), problem.groups.scale_blocks);
            }
            for (int row = 0; row < subproblem.rows.length; ++row) {
                written.push_back(
                    shifted(cpu::plain_problem(problem, subproblem).d, 0, subproblem.rows.first + row, 0).data);
            }
        }
        std::ranges::sort(written);
        EXPECT_TRUE(std::ranges::adjacent_find(written) == written.end()) << "two threads could write one row";
        cpu::run_gemm(problem);  // for the sanitizers
    });
}

TEST(Grouped, CutsAGroupOffWhereTheScalesEnd) {
    std::vector<std::uint8_t> ones(std::size_t{2} * 400, 0x38);
    std::fill(ones.begin() + 200 + 300, ones.end(), 0x40);  // row 1 of group 1 holds twos
    std::array<float, 3> scales = {1, 1, 1};
    const std::array<std::int32_t, 3> lengths = {100, 300, 5};
    std::array<float, 6> d{};
    const Operand operand{{ones.data(), DType::kE4M3}, {scales.data(), DType::kFP32, 0, 1}, kFp8Rows};
    cpu::run_gemm(
        {.m = 2,
         .n = 1,
         .k = 400,
         .a = operand,
         .b = operand,
         .d = {d.data(), DType::kFP32, 1, 1, 2},
         .groups = {
             .kind = Grouping::kKLengths, .count = 3, .layout = lengths.data(), .packed = true, .scale_blocks = 3}});
    EXPECT_EQ(d, (std::array<float, 6>{100, 100, 256, 512, 0, 0}));
}

TEST(Grouped, SharesManySmallGroupsAmongThreads) {
    constexpr int kGroups = 96;
    constexpr int kSide = 128;
    std::vector<std::uint16_t> ones(std::size_t{kSide} * kSide, 0x3F80);
    std::vector<std::int32_t> counts;
    std::vector<float> expected(ones.size() * kGroups, -1);
    std::vector<float> d = expected;
    for (std::ptrdiff_t group = 0; group < kGroups; ++group) {
        counts.push_back(static_cast<int>(group % 7));
        std::fill_n(&expected[group * ones.size()], counts.back() * kSide, kSide);
    }
    const Operand operand{.values = {ones.data(), DType::kBF16, kSide, 1}, .format = {DType::kBF16}};
    cpu::run_gemm({.m = kSide,
                   .n = kSide,
                   .k = kSide,
                   .a = operand,
                   .b = operand,
                   .d = {d.data(), DType::kFP32, kSide, 1, std::ssize(ones)},
                   .groups = {.kind = Grouping::kMasked, .count = kGroups, .layout = counts.data()}});
    EXPECT_TRUE(d == expected);
}

TEST(CheckedRun, PassesRightResultsAndCountsOneCall) {
    for_each_case(25, false, [](GroupedCase& random_case) {
        const std::int64_t calls = counters.cpu_calls;
        dispatch::run_checked(random_case.describe(), {}, random_case.ks_cpu, CheckLevel::kResults, honest);
        EXPECT_TRUE(random_case.output() == random_case.expected_output());
        EXPECT_EQ(counters.cpu_calls, calls + 1);
    });
}

TEST(CheckedRun, NamesAWrongElement) {
    int spoiled = 0;
    for_each_case(20, true, [&](GroupedCase& random_case) {
        const GemmProblem problem = random_case.describe();
        const std::vector<cpu::Subproblem> subproblems = cpu::subproblems_of(problem);
        if (subproblems.empty()) {
            return;
        }
        const cpu::Subproblem& subproblem = subproblems.back();
        const Tensor d = as_tensor(cpu::plain_problem(problem, subproblem).d);
        const int row = subproblem.rows.first + subproblem.rows.length - 1;
        const std::int64_t column = problem.n / 2;
        const std::string text = complaint_about(problem, [&](const GemmProblem& given, const CallContext& context) {
            honest(given, context);
            const float right = element(d, 0, row, column);
            set_element(d, 0, row, column,
                        ++spoiled % 3 == 0 ? std::nanf("") : right + std::copysign(20.0F, right) + right);
        });
        EXPECT_TRUE(text.starts_with("test_gemm: ")) << text;
        EXPECT_NE(text.find(concat("row ", row, ", column ", column)), std::string::npos) << text;
    });
    EXPECT_GT(spoiled, 100);
}

// An FP8 GEMM of 2 x 64 x 2048, and a backend that adds as tensor cores do: 32 terms and the sum so far at a time,
// each cut to 13 bits below the largest.
class TensorCores : public testing::Test {
protected:
    static constexpr int kM = 2;
    static constexpr int kN = 64;
    static constexpr int kK = 2048;

    void draw(const std::function<float(int)>& value) {
        for (int row = 0; row < kM + kN; ++row) {
            for (int k = 0; k < kK; ++k) {
                set_element(values, 0, row, k, value(k));
            }
        }
    }

    [[nodiscard]] double block_sum(int row, int column, int first) const {
        double sum = 0;
        for (int step = first; step < first + 128; step += 32) {
            std::vector<double> terms = {sum};
            double largest = std::fmax(std::abs(sum), 1e-30);
            for (int k = step; k < step + 32; ++k) {
                terms.push_back(element(values, 0, row, k) * element(values, 0, kM + column, k));
                largest = std::max(largest, std::abs(terms.back()));
            }
            const double unit = std::ldexp(1.0, std::ilogb(largest) - 13);
            sum = 0;
            for (const double term : terms) {
                sum += std::trunc(term / unit) * unit;
            }
        }
        return sum;
    }

    std::string complaint(int k_end) {
        const Matrix scales{&one, DType::kFP32};
        const Matrix a{codes.data(), DType::kE4M3, kK, 1};
        const GemmProblem problem{.m = kM,
                                  .n = kN,
                                  .k = kK,
                                  .a = {a, scales, kFp8Rows},
                                  .b = {shifted(a, 0, kM, 0), scales, kFp8Rows},
                                  .d = {d.data(), DType::kFP32, kN, 1}};
        return complaint_about(problem, [&](const GemmProblem& /*problem*/, const CallContext& /*context*/) {
            for (int index = 0; index < kM * kN; ++index) {
                d[index] = 0;
                for (int first = 0; first < k_end; first += 128) {
                    d[index] += static_cast<float>(block_sum(index / kN, index % kN, first));
                }
            }
        });
    }

    float normal() { return std::normal_distribution<float>()(random); }

    std::mt19937 random{2};
    std::vector<std::uint8_t> codes = std::vector<std::uint8_t>(std::size_t{kM + kN} * kK);
    std::vector<float> d = std::vector<float>(std::size_t{kM} * kN);
    Tensor values{.data = codes.data(), .dtype = DType::kE4M3, .rank = 2, .strides = {kK, 1}};
    float one = 1;
};

TEST_F(TensorCores, PassTheCheckUnlessTheyDropABlock) {
    const std::array<std::function<float(int)>, 3> kinds_of_data = {
        [&](int /*k*/) { return normal(); },
        [&](int /*k*/) { return std::abs(normal()); },
        [&](int k) { return k % 128 == 0 ? 60 * normal() : normal(); },
    };
    for (const auto& value : kinds_of_data) {
        draw(value);
        EXPECT_EQ(complaint(kK), "");
        EXPECT_NE(complaint(kK - 128), "");
    }
}

TEST_F(TensorCores, MayGiveNanWhereTheCpuDoes) {
    draw([&](int /*k*/) { return normal(); });
    codes[5] = 0x7F;
    EXPECT_EQ(complaint(kK), "");
    EXPECT_TRUE(std::isnan(d[0]));
}

// Level 1 reads only the layout, so these problems have no data.
class LayoutCheck : public testing::Test {
protected:
    void run(Grouping kind, const std::vector<std::int32_t>& layout, const std::vector<std::int64_t>& ks_cpu = {}) {
        const GemmProblem problem{
            .call = "test_gemm",
            .m = kind == Grouping::kRowIndices ? 3 : 40,
            .n = 1,
            .k = 400,
            .a = {.format = kFp8Rows},
            .groups = {.kind = kind, .count = 3, .layout = layout.data(), .alignment = 16, .scale_blocks = 4}};
        dispatch::run_checked(problem, {}, ks_cpu, CheckLevel::kLayouts,
                              [&](const GemmProblem& /*problem*/, const CallContext& /*context*/) { ++launches; });
    }

    void expect_refusal(Grouping kind, const std::vector<std::int32_t>& layout, std::string_view phrase,
                        const std::vector<std::int64_t>& ks_cpu = {}) {
        EXPECT_TRUE(refuses([&] { run(kind, layout, ks_cpu); }, {"test_gemm: ", phrase}));
        EXPECT_EQ(launches, 0);
    }

    int launches = 0;
};

TEST_F(LayoutCheck, NamesTheBadEntryBeforeAnyLaunch) {
    expect_refusal(Grouping::kRowIndices, {0, -1, 3}, "grouped_layout[2] is 3, but must be a group from 0 to 2");
    expect_refusal(Grouping::kRowIndices, {0, -2, 1}, "grouped_layout[1] is -2");
    expect_refusal(Grouping::kMasked, {40, 41, 0}, "masked_m[1] is 41, but must be from 0 to 40");
    expect_refusal(Grouping::kMasked, {-1, 0, 0}, "masked_m[0] is -1");
    expect_refusal(Grouping::kRowEnds, {20, 10, 40}, "grouped_layout[1] is 10, but the group starts at 32");
    expect_refusal(Grouping::kRowEnds, {5, 9, 40}, "grouped_layout[1] is 9, but the group starts at 16");
    expect_refusal(Grouping::kRowEnds, {5, 20, 41}, "grouped_layout[2] is 41, but M is 40");
    expect_refusal(Grouping::kKEnds, {5, 20, 401}, "grouped_layout[2] is 401, but K is 400");
    expect_refusal(Grouping::kKLengths, {5, -1, 0}, "grouped_layout[1] is -1");
    expect_refusal(Grouping::kKLengths, {256, 128, 17}, "grouped_layout[2] is 17, but must be from 0 to 16");
    expect_refusal(Grouping::kKLengths, {129, 129, 1}, "need 5 blocks of scales, and there are 4");
    expect_refusal(Grouping::kKLengths, {16, 8, 8}, "grouped_layout[1] is 8, but ks_cpu[1] is 16", {16, 16, 0});
    expect_refusal(Grouping::kKEnds, {5, 40, 48}, "ks_cpu[1] is 16, not 32", {16, 16, 16});
}

TEST_F(LayoutCheck, TakesBothWaysToWriteAnEmptyGroup) {
    run(Grouping::kRowEnds, {5, 5, 16});
    run(Grouping::kRowEnds, {40, 48, 48});
    EXPECT_EQ(launches, 2);
}

}  // namespace
}  // namespace gemmsmith
