// Each GEMM of libgemmsmith.so, through the C++ header and so through its C entry point.
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <string>
#include <utility>

#include "gemmsmith/gemmsmith.hpp"

namespace {

using gemmsmith::Quantized;
using gemmsmith::Tensor;
using Four = std::array<float, 4>;

// Both operands hold 1, 2, 3, 4 in any shape, and every scale is 1.
class CApiGemms : public testing::Test {
protected:
    static Tensor view(const void* data, gemmsmith_dtype dtype, std::initializer_list<std::int64_t> shape) {
        const std::int64_t* sizes = shape.begin();
        if (shape.size() == 1) {
            return gemmsmith_vector(data, dtype, GEMMSMITH_CPU, sizes[0]);
        }
        return shape.size() == 2 ? gemmsmith_matrix(data, dtype, GEMMSMITH_CPU, sizes[0], sizes[1])
                                 : gemmsmith_matrices(data, dtype, GEMMSMITH_CPU, sizes[0], sizes[1], sizes[2]);
    }

    Tensor bf16(std::initializer_list<std::int64_t> shape) { return view(halves.data(), GEMMSMITH_BFLOAT16, shape); }
    Quantized fp8(std::initializer_list<std::int64_t> shape, std::initializer_list<std::int64_t> scales) {
        return {view(codes.data(), GEMMSMITH_FLOAT8_E4M3, shape), view(ones.data(), GEMMSMITH_FLOAT32, scales)};
    }
    Tensor d(std::initializer_list<std::int64_t> shape) { return view(output.data(), GEMMSMITH_FLOAT32, shape); }
    Tensor layout(std::int32_t first, std::int32_t second) {
        entries = {first, second};
        return view(entries.data(), GEMMSMITH_INT32, {2});
    }

    Four result() { return std::exchange(output, kUntouched); }

    static constexpr Four kUntouched = {-1, -1, -1, -1};
    std::array<std::uint16_t, 4> halves = {0x3F80, 0x4000, 0x4040, 0x4080};
    std::array<std::uint8_t, 4> codes = {0x38, 0x40, 0x44, 0x48};
    Four ones = {1, 1, 1, 1};
    Four output = kUntouched;
    std::array<std::int32_t, 2> entries{};
    gemmsmith::GemmOptions options;
};

TEST_F(CApiGemms, Dense) {
    const auto expect = [&](auto with_fp8, auto with_bf16, const Quantized& a, const Four& expected) {
        with_fp8(a, fp8({2, 2}, {1, 1}), d({2, 2}), {}, {});
        EXPECT_EQ(result(), expected);
        with_bf16(bf16({2, 2}), bf16({2, 2}), d({2, 2}), {}, {});
        EXPECT_EQ(result(), expected);
    };
    expect(gemmsmith::fp8_gemm_nt, gemmsmith::bf16_gemm_nt, fp8({2, 2}, {2, 1}), {5, 11, 11, 25});
    expect(gemmsmith::fp8_gemm_nn, gemmsmith::bf16_gemm_nn, fp8({2, 2}, {2, 1}), {7, 10, 15, 22});
    expect(gemmsmith::fp8_gemm_tn, gemmsmith::bf16_gemm_tn, fp8({2, 2}, {1, 2}), {10, 14, 14, 20});
    expect(gemmsmith::fp8_gemm_tt, gemmsmith::bf16_gemm_tt, fp8({2, 2}, {1, 2}), {7, 15, 10, 22});
}

TEST_F(CApiGemms, Contiguous) {
    const Quantized a = fp8({2, 2}, {2, 1});
    gemmsmith::m_grouped_fp8_gemm_nt_contiguous(a, fp8({2, 1, 2}, {2, 1, 1}), d({2, 1}), layout(1, -1));
    EXPECT_EQ(result(), (Four{11, 0, -1, -1}));
    gemmsmith::m_grouped_fp8_gemm_nn_contiguous(a, fp8({2, 2, 1}, {2, 1, 1}), d({2, 1}), layout(0, 1));
    EXPECT_EQ(result(), (Four{5, 25, -1, -1}));
    gemmsmith::m_grouped_bf16_gemm_nt_contiguous(bf16({2, 2}), bf16({2, 1, 2}), d({2, 1}), layout(0, 0));
    EXPECT_EQ(result(), (Four{5, 11, -1, -1}));
    options.use_psum_layout = true;
    options.expected_m = 1;
    gemmsmith::m_grouped_bf16_gemm_nn_contiguous(bf16({2, 2}), bf16({2, 2, 1}), d({2, 1}), layout(0, 1), options);
    EXPECT_EQ(result(), (Four{11, 0, -1, -1}));
}

TEST_F(CApiGemms, Masked) {
    gemmsmith::m_grouped_fp8_gemm_nt_masked(fp8({2, 2, 1}, {2, 2, 1}), fp8({2, 1, 1}, {2, 1, 1}), d({2, 2, 1}),
                                            layout(1, 2));
    EXPECT_EQ(result(), (Four{1, -1, 6, 8}));
    options.expected_m = 5;
    options.alpha = 2;
    gemmsmith::m_grouped_bf16_gemm_nt_masked(bf16({2, 2, 1}), bf16({2, 1, 1}), d({2, 2, 1}), layout(0, 1), options);
    EXPECT_EQ(result(), (Four{-1, -1, 12, -1}));
}

TEST_F(CApiGemms, AlongK) {
    gemmsmith::k_grouped_fp8_gemm_nt_contiguous(fp8({4}, {1, 2}), fp8({4}, {1, 2}), d({2, 1, 1}), layout(1, 3));
    EXPECT_EQ(result(), (Four{1, 29, -1, -1}));
    options.ks_cpu = {2, 2};
    gemmsmith::k_grouped_fp8_gemm_tn_contiguous(fp8({4, 1}, {2, 1}), fp8({4, 1}, {2, 1}), d({2, 1, 1}), layout(2, 2),
                                                options);
    EXPECT_EQ(result(), (Four{5, 25, -1, -1}));
    options.ks_cpu = {0, 4};
    options.c = d({2, 1, 1});
    gemmsmith::k_grouped_bf16_gemm_tn_contiguous(bf16({4, 1}), bf16({4, 1}), d({2, 1, 1}), layout(0, 4), options);
    EXPECT_EQ(result(), (Four{-1, 29, -1, -1}));
}

TEST_F(CApiGemms, RefuseOptionsOfOtherCalls) {
    const Tensor square = bf16({2, 2});
    const Tensor groups = bf16({2, 1, 2});
    const Tensor counts = layout(1, 1);
    const Tensor matrix = d({2, 2});
    const Tensor matrices = d({2, 1, 1});
    const auto expect = [&](gemmsmith_status status, const char* phrase) {
        EXPECT_EQ(status, GEMMSMITH_INVALID_ARGUMENT);
        EXPECT_NE(std::string(gemmsmith_last_error()).find(phrase), std::string::npos) << gemmsmith_last_error();
        EXPECT_EQ(output, kUntouched);
    };
    gemmsmith_gemm_options plain{.size = sizeof(plain), .use_psum_layout = 1};
    expect(gemmsmith_bf16_gemm_nt(&square, &square, &matrix, &plain, nullptr), "use_psum_layout was given");
    plain = {.size = sizeof(plain), .ks_cpu_count = 2};
    expect(gemmsmith_m_grouped_bf16_gemm_nt_masked(&groups, &groups, &matrices, &counts, &plain, nullptr),
           "ks_cpu was given");
    expect(gemmsmith_k_grouped_bf16_gemm_tn_contiguous(&square, &square, &matrices, &counts, &plain, nullptr),
           "ks_cpu_count is 2 and ks_cpu is NULL");
    expect(gemmsmith_m_grouped_bf16_gemm_nt_masked(&groups, &groups, &matrices, nullptr, nullptr, nullptr),
           "masked_m is NULL");
}

// CMakeLists.txt runs this with the variables set too.
TEST_F(CApiGemms, FollowTheEnvironment) {
    int enabled = -1;
    gemmsmith::check(gemmsmith_are_deterministic_algorithms_enabled(&enabled));
    const int at_start = enabled;
    EXPECT_EQ(at_start, std::getenv("GEMMSMITH_DETERMINISTIC") != nullptr ? 1 : 0);
    gemmsmith::check(gemmsmith_use_deterministic_algorithms(1 - at_start));
    gemmsmith::check(gemmsmith_are_deterministic_algorithms_enabled(&enabled));
    EXPECT_EQ(enabled, 1 - at_start);
    gemmsmith::check(gemmsmith_use_deterministic_algorithms(at_start));

    const auto overfill = [&] {
        gemmsmith::m_grouped_bf16_gemm_nt_masked(bf16({2, 2, 1}), bf16({2, 1, 1}), d({2, 2, 1}), layout(3, -1));
    };
    if (std::getenv("GEMMSMITH_CHECK") != nullptr) {
        EXPECT_THROW(overfill(), gemmsmith::Error);
        EXPECT_EQ(result(), kUntouched);
    } else {
        overfill();
        EXPECT_EQ(result(), (Four{1, 2, -1, -1}));
    }
}

}  // namespace
