// What the transposed, 16-bit and grouped calls refuse. Nothing runs, so the tensors have addresses but no memory.
#include <gtest/gtest.h>

#include "ops/gemm/gemm.h"
#include "tests/cpp/calls/refusal.h"

namespace gemmsmith {
namespace {

using Sizes = std::initializer_list<std::int64_t>;

class GroupedChecks : public testing::Test {
protected:
    Tensor tensor(DType dtype, Sizes shape) {
        address += std::uintptr_t{1} << 40;
        Tensor result{.data = reinterpret_cast<void*>(address), .dtype = dtype, .rank = static_cast<int>(shape.size())};
        std::int64_t stride = 1;
        for (int dimension = result.rank - 1; dimension >= 0; --dimension) {
            result.shape[dimension] = shape.begin()[dimension];
            result.strides[dimension] = stride;
            stride *= result.shape[dimension];
        }
        return result;
    }

    void fp8(Sizes a, Sizes a_scales, Sizes b, Sizes b_scales, Sizes d) {
        call = {.a = tensor(DType::kE4M3, a),
                .a_scales = tensor(DType::kFP32, a_scales),
                .b = tensor(DType::kE5M2, b),
                .b_scales = tensor(DType::kFP32, b_scales),
                .d = tensor(DType::kFP32, d)};
    }

    void bf16(Sizes a, Sizes b, Sizes d) {
        call = {.a = tensor(DType::kBF16, a), .b = tensor(DType::kBF16, b), .d = tensor(DType::kBF16, d)};
    }

    Tensor layout(std::int64_t size) { return tensor(DType::kInt32, {size}); }

    template <typename Call, typename... Groups>
    void expect_refusal(std::string_view phrase, const Call& family, const Groups&... groups) {
        EXPECT_TRUE(refuses([&] { ops::describe(family, call, groups...); }, {family.name, phrase}));
    }

    std::uintptr_t address = 0;
    ops::GemmArguments call;
};

TEST_F(GroupedChecks, TellScalesOfAnotherRecipeFromTransposedOnes) {
    const ops::KGroups groups{layout(2)};
    fp8({256, 4}, {2, 4}, {256, 200}, {2, 200}, {2, 4, 200});  // as many blocks along K as along N
    call.recipe.both = {1, 128, 128};
    expect_refusal("needs [2, 2]. They fit another recipe: pass recipe=(1, 1, 128)", ops::kFp8KGroupedTn, groups);
    fp8({256, 4}, {2, 4}, {256, 200}, {2, 2}, {2, 4, 200});
    expect_refusal("needs [2, 200]. They fit another recipe: pass recipe=(1, 128, 128)", ops::kFp8KGroupedTn, groups);
    call.b_scales = tensor(DType::kFP32, {200, 2});
    expect_refusal("needs [2, 200]. They look transposed", ops::kFp8KGroupedTn, groups);
    call.b_scales = tensor(DType::kFP32, {200, 3});
    expect_refusal("needs [2, 200]. Pass one scale for each block", ops::kFp8KGroupedTn, groups);
}

TEST_F(GroupedChecks, SpeakOfShapesAsTheyWerePassed) {
    fp8({4, 300}, {4, 3}, {130, 300}, {2, 3}, {4, 130});
    expect_refusal("a is [4, 300] and b is [130, 300], but they must be [M, K] and [K, N]. b looks", ops::kFp8GemmNn);
    expect_refusal("they must be [K, M] and [N, K]. a looks transposed", ops::kFp8GemmTt);
    fp8({300, 4}, {4, 3}, {300, 130}, {3, 2}, {4, 130});
    expect_refusal("a is [300, 4] in 128x1 blocks, which needs [3, 4]. They look transposed", ops::kFp8GemmTn);
    fp8({300, 4}, {3, 4}, {300, 130}, {3, 130}, {4, 130});
    expect_refusal("needs [3, 2]. They fit another recipe: pass recipe=(1, 1, 128)", ops::kFp8GemmTn);
    fp8({4, 300}, {4, 3}, {5, 300, 130}, {5, 2, 3}, {4, 130});
    expect_refusal("needs [5, 3, 2]. They look transposed: pass scales.mT", ops::kFp8ContiguousNn,
                   ops::ContiguousGroups{layout(4)});
    bf16({4, 300}, {300, 130}, {4, 130});
    expect_refusal("must be 3-D: [G, K, N]", ops::kBf16ContiguousNn, ops::ContiguousGroups{layout(4)});
}

TEST_F(GroupedChecks, WantOneSixteenBitTypeAndNoScales) {
    bf16({4, 8}, {6, 8}, {4, 6});
    call.recipe.both = {1, 128, 128};
    expect_refusal("a recipe was given", ops::kBf16GemmNt);
    call.b_scales = tensor(DType::kFP32, {1, 1});
    expect_refusal("b's scale tensor was given", ops::kBf16GemmNt);
    call.b.dtype = DType::kFP16;
    expect_refusal("a has dtype bfloat16, but b has float16", ops::kBf16GemmNt);
    call.a.dtype = DType::kE4M3;
    expect_refusal("must be bfloat16 or float16", ops::kBf16GemmNt);
}

TEST_F(GroupedChecks, HoldALayoutToItsForm) {
    bf16({3, 4, 8}, {3, 6, 8}, {3, 4, 6});
    const auto expect = [&](std::string_view phrase, const Tensor& counts, std::int64_t expected_m = 1) {
        expect_refusal(phrase, ops::kBf16MaskedNt, ops::MaskedGroups{counts, expected_m});
    };
    expect("masked_m has shape [4], but must be [G], and a is [3, 4, 8]", layout(4));
    expect("masked_m has dtype float32", tensor(DType::kFP32, {3}));
    expect("masked_m has shape [3, 1]", tensor(DType::kInt32, {3, 1}));
    expect("expected_m is -1", layout(3), -1);
    Tensor counts = layout(3);
    EXPECT_EQ(ops::describe(ops::kBf16MaskedNt, call, {counts, 99})->groups.expected_rows, 4);
    counts.data = call.d.data;
    expect("overlaps masked_m", counts);
    counts.strides = {2};
    expect("masked_m has strides [2]", counts);
    call.a.device = call.b.device = call.d.device = {.kind = Device::Kind::kCuda};
    expect("masked_m is on cpu, but a is on cuda:0", layout(3));
}

TEST_F(GroupedChecks, WantGroupsOfRowsToAgree) {
    const ops::MaskedGroups masked{layout(3)};
    bf16({3, 4, 8}, {2, 6, 8}, {3, 4, 6});
    expect_refusal("same G and K", ops::kBf16MaskedNt, masked);
    bf16({3, 4, 8}, {3, 6, 8}, {2, 4, 6});
    expect_refusal("needs [3, 4, 6]", ops::kBf16MaskedNt, masked);
    bf16({3, 4, 8}, {3, 6, 8}, {3, 4, 6});
    call.d.strides[0] = 18;
    expect_refusal("overlaps itself", ops::kBf16MaskedNt, masked);
    call.c = call.d;
    expect_refusal("c was given", ops::kBf16MaskedNt, masked);
    bf16({65537, 1, 8}, {65537, 1, 8}, {65537, 1, 1});
    expect_refusal("at most 65536 groups", ops::kBf16MaskedNt, masked);
    bf16({3, 1 << 19, 8}, {3, 1 << 18, 8}, {3, 1 << 19, 1 << 18});
    expect_refusal("largest output", ops::kBf16MaskedNt, masked);

    bf16({4, 8}, {3, 6, 8}, {4, 6});
    expect_refusal("[M] without use_psum_layout", ops::kBf16ContiguousNt, ops::ContiguousGroups{layout(3)});
    expect_refusal("[G] with use_psum_layout", ops::kBf16ContiguousNt, ops::ContiguousGroups{layout(4), true});
    expect_refusal("use_psum_layout is off", ops::kBf16ContiguousNt, ops::ContiguousGroups{layout(4), false, 2});
}

TEST_F(GroupedChecks, TakeNoGroupsAtAll) {
    bf16({4, 8}, {0, 6, 8}, {4, 6});
    const GemmProblem zeros = ops::describe(ops::kBf16ContiguousNt, call, {layout(4)}).value();
    EXPECT_TRUE(zeros.k == 0 && zeros.groups.kind == Grouping::kNone);
    EXPECT_FALSE(ops::describe(ops::kBf16ContiguousNt, call, {layout(0), true}));
    bf16({0, 4}, {0, 6}, {0, 4, 6});
    EXPECT_FALSE(ops::describe(ops::kBf16KGroupedTn, call, {layout(0)}));
}

TEST_F(GroupedChecks, HoldTheHostsLengthsToTheTensors) {
    const auto expect = [&](std::string_view phrase, Sizes lengths, bool psum = false) {
        expect_refusal(phrase, ops::kFp8KGroupedTn, ops::KGroups{layout(2), lengths, psum});
    };
    const auto fit_16 = [&](Sizes lengths, bool psum = false) {
        return ops::describe(ops::kFp8KGroupedTn, call, {layout(2), lengths, psum})->groups.lengths_fit_16;
    };
    fp8({256, 4}, {3, 4}, {256, 6}, {3, 6}, {2, 4, 6});
    EXPECT_TRUE(fit_16({16, 240}));
    EXPECT_FALSE(fit_16({8, 248}));
    EXPECT_FALSE(fit_16({}));
    expect("ks_cpu has 1 lengths, but d is [2, 4, 6]", {256});
    expect("ks_cpu[1] is -1", {257, -1});
    expect("ks_cpu adds up to 255", {5, 250});
    expect("need 2 blocks along K, as in [2, 4]", {128, 128});
    expect("need 2 blocks", {128, 128}, true);
    expect("ks_cpu[0] is 16, but with use_psum_layout", {16, 240}, true);
    fp8({256, 4}, {2, 4}, {256, 6}, {2, 6}, {2, 4, 6});
    EXPECT_FALSE(fit_16({128, 128}, true));  // the true lengths may be anything
    call.b_scales = tensor(DType::kFP32, {3, 6});
    expect("b's scales have shape [3, 6]", {});
    call.a_scales = tensor(DType::kFP32, {4, 2});
    expect("needs [2, 4]. They look transposed", {});
    call.c = call.d;
    call.c->strides[0] += 4;
    expect("partly overlaps d", {});
}

TEST_F(GroupedChecks, FindKFromPackedOperands) {
    constexpr std::int64_t kK = 1 << 20;
    fp8({kK * 4096}, {4096, 9000}, {kK * 8}, {8, 9000}, {2, 4096, 8});
    const GemmProblem problem = ops::describe(ops::kFp8KGroupedNt, call, {layout(2)}).value();
    EXPECT_TRUE(problem.k == kK && problem.groups.packed && problem.groups.scale_blocks == 9000);
    expect_refusal("use_psum_layout is on", ops::kFp8KGroupedNt, ops::KGroups{layout(2), {}, true});
    call.a.strides = {2};
    expect_refusal("a has strides [2]", ops::kFp8KGroupedNt, ops::KGroups{layout(2)});
    call.b.shape[0] += 8;
    expect_refusal("needs [K * 4096] and [K * 8]", ops::kFp8KGroupedNt, ops::KGroups{layout(2)});
}

}  // namespace
}  // namespace gemmsmith
