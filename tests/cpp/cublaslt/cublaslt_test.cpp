// What the wrappers tell cuBLASLt, against stand-ins for it and for the driver.
#include <array>
#include <numeric>
#include <vector>

#include "cuda/cublaslt_api.h"
#include "dispatch/operations.h"
#include "gemmsmith/cublaslt.h"
#include "stand_in.h"
#include "tests/cpp/runtime/stand_in/stand_in.h"
#include "tests/cpp/runtime/support.h"

namespace gemmsmith::test {
namespace {

namespace api = cuda::cublaslt::api;
using stand_in::cublaslt::record;

constexpr Device kGpu{.kind = Device::Kind::kCuda};

// Tensors with addresses but no memory, which will do for any type but FP32.
gemmsmith_tensor matrix_at(std::uintptr_t gigabytes, gemmsmith_dtype dtype, std::int64_t rows, std::int64_t columns) {
    return gemmsmith_matrix(reinterpret_cast<void*>(gigabytes << 30), dtype, 0, rows, columns);
}

struct Gemm {
    gemmsmith_tensor a = matrix_at(1, GEMMSMITH_BFLOAT16, 16, 64);
    gemmsmith_tensor b = matrix_at(2, GEMMSMITH_BFLOAT16, 32, 64);
    gemmsmith_tensor d = matrix_at(3, GEMMSMITH_BFLOAT16, 16, 32);
    gemmsmith_context context{.size = sizeof(gemmsmith_context)};

    [[nodiscard]] gemmsmith_status run() const { return gemmsmith_cublaslt_gemm_nt(&a, &b, &d, nullptr, &context); }
};

void expect_last_error_has(const char* words) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, gemmsmith_last_error());
}

// The stride of a dimension of size 1 means nothing, so it is one that cuBLASLt would refuse.
Matrix padded(std::vector<float>& values, std::int64_t rows, std::int64_t columns, bool row_major) {
    return {.data = values.data(),
            .row_stride = rows == 1 ? 0 : (row_major ? 7 : 1),
            .column_stride = columns == 1 ? 0 : (row_major ? 1 : 6),
            .group_stride = 50};
}

ISOLATED_TEST(CublasLt, BatchesInEveryOrderMatchTheCpu) {
    std::vector<float> inputs(160);
    std::iota(inputs.begin(), inputs.end(), -70.0F);
    for (const auto& [m, n, k] : {std::array{3, 4, 5}, {1, 4, 5}, {3, 1, 5}, {3, 4, 1}, {1, 1, 1}}) {
        for (int orders = 0; orders < 4; ++orders) {
            std::vector<float> result(160);
            std::vector<float> expected(160);
            GemmProblem problem{
                .device = kGpu,
                .m = m,
                .n = n,
                .k = k,
                .a = {.values = padded(inputs, m, k, orders % 2 == 0), .format = {DType::kFP32}},
                .b = {.values = padded(inputs, n, k, orders / 2 == 0), .format = {DType::kFP32}},
                .d = {.data = result.data(), .row_stride = 5, .column_stride = 1, .group_stride = 40},
                .epilogue = {.alpha = 2,
                             .beta = -3,
                             .c = {.data = inputs.data(), .row_stride = 9, .column_stride = 1, .group_stride = 30}},
                .groups = {.kind = Grouping::kBatch, .count = 3}};
            dispatch::run_in_cublaslt(problem, {});
            problem.device = {};
            problem.d.data = expected.data();
            dispatch::run_in_cublaslt(problem, {});
            EXPECT_EQ(result, expected) << m << " x " << n << " x " << k << " in orders " << orders;
        }
    }
    EXPECT_EQ(record().calls.back().operation.type, api::kComputeTf32);
}

ISOLATED_TEST(CublasLt, SearchesOnceForEachAlignmentSmLimitAndDevice) {
    Gemm gemm;
    const auto searches_of_two_calls = [&] {
        record().searches = 0;
        EXPECT_EQ(gemm.run(), GEMMSMITH_OK);
        EXPECT_EQ(gemm.run(), GEMMSMITH_OK);
        return record().searches;
    };
    EXPECT_EQ(searches_of_two_calls(), 1);
    gemm.a = matrix_at(4, GEMMSMITH_BFLOAT16, 16, 64);
    EXPECT_EQ(searches_of_two_calls(), 0);

    gemm.a.data = static_cast<char*>(gemm.a.data) + 8;
    EXPECT_EQ(searches_of_two_calls(), 1);
    EXPECT_EQ(record().preference.attributes[api::kAlignmentOfB], 8);
    EXPECT_EQ(record().preference.attributes[api::kAlignmentOfA], 256);

    ASSERT_EQ(gemmsmith_set_num_sms(100), GEMMSMITH_OK);
    EXPECT_EQ(searches_of_two_calls(), 1);
    EXPECT_EQ(record().calls.back().operation.attributes[api::kSmCountTarget], 100);

    gemm.a.device = gemm.b.device = gemm.d.device = 1;
    EXPECT_EQ(searches_of_two_calls(), 1);
    EXPECT_NE(record().calls.back().handle, record().calls.front().handle);
}

ISOLATED_TEST(CublasLt, EachCallHasAWorkspaceOnItsStreamEvenInACapture) {
    Gemm gemm;
    for (std::size_t call = 0; call < 2; ++call) {
        void* stream = gemm.context.stream = stand_in::create_stream(0);
        stand_in::begin_capture(stream);
        ASSERT_EQ(gemm.run(), GEMMSMITH_OK);
        EXPECT_TRUE(stand_in::end_capture(stream));
        EXPECT_EQ(record().calls.at(call).stream, stream);
        EXPECT_NE(record().calls.at(call).workspace, nullptr);
        const stand_in::Allocation& allocation = stand_in::record().allocations.at(call);
        EXPECT_EQ(allocation.stream, stream);
        EXPECT_EQ(allocation.bytes, stand_in::cublaslt::kWorkspaceBytes);
        EXPECT_TRUE(allocation.freed);
    }
}

ISOLATED_TEST(CublasLt, RejectionsKeepNoDescriptor) {
    Gemm gemm;
    gemm.d.dtype = GEMMSMITH_FLOAT16;
    for (int call = 0; call < 20000; ++call) {
        ASSERT_EQ(gemm.run(), GEMMSMITH_INVALID_ARGUMENT);
    }
    expect_last_error_has("cublaslt_gemm_nt: cuBLASLt has no algorithm on cuda:0 for a in bfloat16");
    EXPECT_EQ(record().searches, 20000);
    EXPECT_EQ(record().live_descriptors, 0);
    EXPECT_EQ(Gemm{}.run(), GEMMSMITH_OK);
}

ISOLATED_TEST(CublasLt, KeepsABoundedNumberOfChoices) {
    Gemm gemm;
    ASSERT_EQ(gemm.run(), GEMMSMITH_OK);
    const int descriptors_of_one = record().live_descriptors;
    for (int m = 1; m <= 5000; ++m) {
        gemm.a.shape[0] = gemm.d.shape[0] = m;
        ASSERT_EQ(gemm.run(), GEMMSMITH_OK);
    }
    EXPECT_LE(record().live_descriptors, 4096 * descriptors_of_one);
}

ISOLATED_TEST(CublasLt, AMissingLibraryIsNamedWithTheFix) {
    set_variable("GEMMSMITH_CUBLASLT", sandbox());
    EXPECT_EQ(Gemm{}.run(), GEMMSMITH_UNAVAILABLE);
    expect_last_error_has("no usable cuBLASLt");
    expect_last_error_has("pip install nvidia-cublas");
    set_variable("GEMMSMITH_CUBLASLT", "");
    EXPECT_EQ(Gemm{}.run(), GEMMSMITH_OK);
}

ISOLATED_TEST(CublasLt, Nvfp4NeedsBlackwellAndFollowsItsScales) {
    stand_in::machine().gpus = {{}, {.major = 10}};
    const auto multiply = [](gemmsmith_device device, std::uintptr_t scales_at) {
        const auto scales = [&](std::uintptr_t gigabytes) {
            return gemmsmith_tensor{reinterpret_cast<void*>(gigabytes << 30),
                                    GEMMSMITH_UINT8,
                                    device,
                                    5,
                                    {1, 2, 32, 4, 4},
                                    {1024, 512, 16, 4, 1}};
        };
        Gemm gemm{.a = matrix_at(1, GEMMSMITH_INT8, 16, 64), .b = matrix_at(2, GEMMSMITH_INT8, 32, 64)};
        gemm.a.device = gemm.b.device = gemm.d.device = device;
        const gemmsmith_tensor a_scales = scales(scales_at);
        const gemmsmith_tensor b_scales = scales(scales_at + 1);
        return gemmsmith_cublaslt_nvfp4_gemm_nt(&gemm.a, &a_scales, &gemm.b, &b_scales, &gemm.d, nullptr, nullptr);
    };
    EXPECT_EQ(multiply(0, 4), GEMMSMITH_UNAVAILABLE);
    expect_last_error_has("compute capability 9.0");
    for (const std::uintptr_t scales_at : {4, 6}) {
        ASSERT_EQ(multiply(1, scales_at), GEMMSMITH_OK) << gemmsmith_last_error();
        stand_in::cublaslt::Call& call = record().calls.back();
        EXPECT_EQ(call.operation.attributes[api::kScalesOfB], scales_at << 30);
        EXPECT_EQ(call.operation.attributes[api::kScalesOfA], (scales_at + 1) << 30);
        EXPECT_EQ(call.operation.attributes[api::kScaleModeOfA], api::kScaleEach16InE4M3);
        EXPECT_EQ(call.a.type, api::kE2M1);
        EXPECT_EQ(call.a.leading, 128);
    }
}

}  // namespace
}  // namespace gemmsmith::test
