#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "ops/gemm/gemm.h"
#include "tests/cpp/calls/refusal.h"

namespace gemmsmith {
namespace {

constexpr std::int64_t kM = 4;
constexpr std::int64_t kN = 130;
constexpr std::int64_t kK = 300;
constexpr Device kGpu0{.kind = Device::Kind::kCuda, .ordinal = 0};
constexpr Device kGpu1{.kind = Device::Kind::kCuda, .ordinal = 1};

// A valid call, which each test then changes. Every tensor has its own slot of one buffer.
class Checks : public testing::Test {
protected:
    static constexpr std::size_t kSlotBytes = 1 << 16;
    static constexpr unsigned char kFill = 0x38;

    unsigned char* slot(int index) { return &memory[index * kSlotBytes]; }

    Tensor matrix(int index, DType dtype, std::int64_t rows, std::int64_t columns) {
        return {.data = slot(index), .dtype = dtype, .rank = 2, .shape = {rows, columns}, .strides = {columns, 1}};
    }

    ops::GemmArguments sized(std::int64_t m, std::int64_t n, std::int64_t k) {
        return {.a = matrix(0, DType::kE4M3, m, k),
                .a_scales = matrix(1, DType::kFP32, m, (k + 127) / 128),
                .b = matrix(2, DType::kE4M3, n, k),
                .b_scales = matrix(3, DType::kFP32, (n + 127) / 128, (k + 127) / 128),
                .d = matrix(6, DType::kBF16, m, n),
                .c = matrix(4, DType::kBF16, m, n),
                .bias = Tensor{.data = slot(5), .dtype = DType::kFP32, .rank = 1, .shape = {n}, .strides = {1}}};
    }

    // Also checks that nothing was written, and makes the call valid again.
    void expect_refusal(std::initializer_list<std::string_view> phrases) {
        const auto run = [&] { ops::gemm(ops::kFp8GemmNt, call, {}); };
        EXPECT_TRUE(refuses(run, phrases));
        EXPECT_TRUE(refuses(run, {"fp8_gemm_nt: "}));
        EXPECT_EQ(std::ranges::count(memory, kFill), std::ssize(memory));
        call = sized(kM, kN, kK);
    }

    GemmProblem problem() { return ops::describe(ops::kFp8GemmNt, call).value(); }

    std::vector<std::pair<std::string, Tensor*>> tensors() {
        return {{"a ", &call.a},       {"a's scale", &*call.a_scales},
                {"b ", &call.b},       {"b's scale", &*call.b_scales},
                {"d ", &call.d},       {"c ", &*call.c},
                {"bias ", &*call.bias}};
    }

    std::vector<unsigned char> memory = std::vector<unsigned char>(7 * kSlotBytes, kFill);
    ops::GemmArguments call = sized(kM, kN, kK);
};

TEST_F(Checks, DescribeAValidCall) {
    call.alpha = 0.5;
    call.constant_weights = true;
    call.a_scales->strides = {1, 8};
    call.b.strides = {1, 133};
    call.d.strides[0] = 131;
    call.bias->strides[0] = 3;
    const GemmProblem result = problem();
    const auto layout = [](const Matrix& m) { return std::tuple(m.data, m.row_stride, m.column_stride); };
    EXPECT_EQ(std::tuple(result.m, result.n, result.k), std::tuple(kM, kN, kK));
    EXPECT_EQ(layout(result.a.values), std::tuple(call.a.data, kK, 1));
    EXPECT_EQ(layout(result.a.scales), std::tuple(call.a_scales->data, 1, 8));
    EXPECT_EQ(layout(result.b.values), std::tuple(call.b.data, 1, 133));
    EXPECT_EQ(layout(result.b.scales), std::tuple(call.b_scales->data, 3, 1));
    EXPECT_EQ(layout(result.d), std::tuple(call.d.data, 131, 1));
    EXPECT_EQ(layout(result.epilogue.c), std::tuple(call.c->data, kN, 1));
    EXPECT_EQ(result.epilogue.bias.column_stride, 3);
    EXPECT_EQ(result.a.format.block_rows, 1);
    EXPECT_EQ(result.b.format.block_rows, 128);
    EXPECT_EQ(result.epilogue.alpha, 0.5F);
    EXPECT_TRUE(result.constant_weights);
}

TEST_F(Checks, NameWhicheverTensorIsAtFault) {
    for (const auto& [name, tensor] : tensors()) {
        SCOPED_TRACE(name);
        const std::string subject = ": " + name;
        tensor->rank = 3;
        expect_refusal({subject, "-D"});
        tensor->rank = 9;
        expect_refusal({subject, "9 dimensions"});
        tensor->shape[0] = -2;
        expect_refusal({subject, "[-2", "negative"});
        tensor->shape[0] = std::numeric_limits<std::int64_t>::max();
        expect_refusal({subject, "largest size is 2147479552"});
        tensor->dtype = DType::kInt64;
        expect_refusal({subject, "int64"});
        tensor->data = nullptr;
        expect_refusal({subject, "null"});
        tensor->strides[0] = -400;
        expect_refusal({subject, "[-400", "negative"});
        tensor->strides[0] = std::numeric_limits<std::int64_t>::max();
        expect_refusal({subject, "reach over"});
        tensor->device = kGpu0;
        expect_refusal({" " + name, "cuda:0", "cpu"});
        if (bytes_of(tensor->dtype) > 1) {
            tensor->data = static_cast<char*>(tensor->data) + 1;
            expect_refusal({subject, "multiple of"});
        }
    }
    ops::gemm(ops::kFp8GemmNt, call, {});
    EXPECT_NE(*slot(6), kFill);
}

TEST_F(Checks, TellTwoGpusApart) {
    for (const auto& [name, tensor] : tensors()) {
        tensor->device = kGpu1;
    }
    EXPECT_EQ(problem().device, kGpu1);
    call.b_scales->device = kGpu0;
    expect_refusal({"b's scale tensor is on cuda:0, but b is on cuda:1"});
}

TEST_F(Checks, RefuseShapesThatDisagree) {
    call.b.shape = {kN, 256};
    expect_refusal({"a is [4, 300] and b is [130, 256]", "same K"});
    call.b.shape = {kK, kN};
    expect_refusal({"pass b.t()"});
    call.d.shape = {kN, kM};
    expect_refusal({"d has shape [130, 4]", "needs [4, 130]"});
    call.c->shape = {1, kN};
    expect_refusal({"c has shape [1, 130]"});
    call.bias->shape = {kM};
    expect_refusal({"bias has shape [4]", "needs [130]"});
    call.a_scales->shape = {kM, 2};
    expect_refusal({"a's scales have shape [4, 2]", "1x128 blocks", "needs [4, 3]"});
    call.b_scales->shape = {3, 2};
    expect_refusal(
        {"b's scales have shape [3, 2], but b is [130, 300] in 128x128 blocks, which needs [2, 3]. "
         "They look transposed: pass scales.t()."});
    call.b_scales.reset();
    expect_refusal({"b has no scales"});
}

TEST_F(Checks, RefuseOtherTypes) {
    call.a.dtype = DType::kBF16;
    expect_refusal({"a has dtype bfloat16, but must be float8_e4m3fn"});
    call.d.dtype = DType::kE4M3;
    expect_refusal({"bfloat16, float16 or float32"});
    call.c->dtype = DType::kFP16;
    expect_refusal({"c has dtype float16, but d has bfloat16"});
    for (const double alpha :
         {1e39, -std::numeric_limits<double>::infinity(), std::numeric_limits<double>::quiet_NaN()}) {
        call.alpha = alpha;
        expect_refusal({"alpha is", "finite"});
    }
}

TEST_F(Checks, TakeEachSpellingOfTheRecipeAndNoMix) {
    constexpr std::array<std::int64_t, 3> kBoth = {1, 128, 128};
    constexpr std::array<std::int64_t, 2> kA = {1, 128};
    constexpr std::array<std::int64_t, 2> kB = {128, 128};
    call.recipe = {.both = kBoth};
    EXPECT_EQ(problem().b.format.block_rows, 128);
    call.recipe = {.a = kA, .b = kB};
    EXPECT_EQ(problem().b.format.block_rows, 128);
    call.recipe = {.both = kBoth, .b = kB};
    expect_refusal({"together with recipe_b"});
    call.recipe = {.a = kA};
    expect_refusal({"recipe_a was given without recipe_b"});
    call.recipe = {.both = {{1, 1, 64}}};
    expect_refusal({"recipe is (1, 1, 64)"});
    call.recipe = {.a = kB, .b = kB};
    expect_refusal({"recipe_a is (128, 128)"});
    call.recipe = {.a = kA, .b = {{0, 0}}};
    expect_refusal({"recipe_b is (0, 0)"});
}

TEST_F(Checks, RefuseAnOutputThatIsNotRowMajorOrRepeatsItself) {
    call.d.strides = {1, kM};
    expect_refusal({"d has strides [1, 4]", "last stride must be 1"});
    call.c->strides = {1, kM};
    expect_refusal({"c has strides [1, 4]"});
    for (const std::int64_t stride : {std::int64_t{0}, std::int64_t{1}, kN - 1}) {
        call.d.strides[0] = stride;
        expect_refusal({"overlaps itself"});
    }
}

TEST_F(Checks, IgnoreTheStrideOfASizeOneDimension) {
    for (const std::int64_t stride :
         {std::numeric_limits<std::int64_t>::min(), std::int64_t{0}, std::numeric_limits<std::int64_t>::max()}) {
        call = sized(1, 1, 1);
        call.c = call.d;
        for (const auto& [name, tensor] : tensors()) {
            tensor->strides = {stride, stride};
        }
        call.c->strides = {7, 7};
        EXPECT_EQ(problem().d.column_stride, 1);
        EXPECT_EQ(problem().epilogue.c.row_stride, problem().d.row_stride);
        EXPECT_EQ(problem().a.values.row_stride, 1);
    }
}

TEST_F(Checks, TakeBroadcastInputs) {
    call.a.strides = {0, 1};
    call.b_scales->strides = {0, 0};
    call.c->strides = {0, 1};
    call.bias->strides = {0};
    const GemmProblem result = problem();
    EXPECT_EQ(result.a.values.row_stride, 0);
    EXPECT_EQ(result.b.scales.column_stride, 0);
    EXPECT_EQ(result.epilogue.c.row_stride, 0);
    EXPECT_EQ(result.epilogue.bias.column_stride, 0);
}

TEST_F(Checks, RefuseAnOutputOverAnInput) {
    for (const auto& [name, tensor] : tensors()) {
        if (tensor != &call.d) {
            tensor->data = slot(6) + kM * kN * 2 - 4;
            expect_refusal({"overlaps", " " + name});
        }
    }
    call.c = call.d;
    EXPECT_EQ(problem().epilogue.c.data, call.d.data);
    call.c->strides[0] = kN + 2;
    expect_refusal({"partly overlaps d"});
}

TEST_F(Checks, TakeColumnSlicesOfOneBuffer) {
    call.a.strides[0] = 1000;
    call.d.data = slot(0) + kK;
    call.d.strides[0] = 500;
    call.c->data = slot(0) + kK + 2 * kN;
    call.c->strides[0] = 500;
    EXPECT_EQ(problem().d.data, slot(0) + kK);
    call.d.data = slot(0) + kK - 2;
    expect_refusal({"overlaps a"});
}

TEST_F(Checks, ExamineNoDataOrScalesOfAnEmptyProblem) {
    for (const auto& [m, n] : {std::pair<std::int64_t, std::int64_t>{0, kN}, {kM, 0}}) {
        call = sized(m, n, kK);
        call.a_scales->rank = 0;
        call.b_scales.reset();
        call.a.data = call.b.data = call.d.data = nullptr;
        EXPECT_FALSE(ops::describe(ops::kFp8GemmNt, call));
        call.b.shape[1] = 1;
        expect_refusal({"same K"});
    }
    call = sized(kM, kN, 0);
    call.a.data = call.b.data = nullptr;
    call.a_scales->dtype = DType::kInt32;
    EXPECT_EQ(problem().k, 0);
}

TEST_F(Checks, HoldTheOutputToItsLimit) {
    constexpr std::int64_t kSide = std::int64_t{1} << 19;
    call = sized(kSide, kSide, 0);
    call.c.reset();
    call.bias.reset();
    EXPECT_EQ(problem().m * problem().n, kMaxOutputElements);
    call = sized(kSide, kSide + 1, 0);
    expect_refusal({"largest output has 274877906944 elements"});
    call = sized(kMaxExtent, kMaxExtent, kMaxExtent);
    expect_refusal({"largest output"});
}

}  // namespace
}  // namespace gemmsmith
