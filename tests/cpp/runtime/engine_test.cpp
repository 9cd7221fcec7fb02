// Whole calls, from the checks to the launch, against the stand-in driver.
#include <algorithm>
#include <thread>

#include "core/settings.h"
#include "dispatch/run.h"
#include "jit/nvrtc.h"
#include "launch/gpu_state.h"
#include "launch/tuning.h"
#include "ops/gemm/gemm.h"
#include "stand_in/stand_in.h"
#include "support.h"

namespace gemmsmith::test {
namespace {

using stand_in::machine;
using stand_in::record;

// An FP8 GEMM whose tensors have addresses but no memory, since the stand-in runs nothing.
void multiply(int device, void* stream, std::int64_t m, std::int64_t n, std::int64_t k) {
    std::uintptr_t address = 0;
    const auto matrix = [&](DType dtype, std::int64_t rows, std::int64_t columns) {
        address += std::uintptr_t{1} << 40;
        return Tensor{.data = reinterpret_cast<void*>(address),
                      .dtype = dtype,
                      .device = {.kind = Device::Kind::kCuda, .ordinal = device},
                      .rank = 2,
                      .shape = {rows, columns},
                      .strides = {columns, 1}};
    };
    const std::int64_t blocks = (k + kScaleBlock - 1) / kScaleBlock;
    ops::gemm(ops::kFp8GemmNt,
              {.a = matrix(DType::kE4M3, m, k),
               .a_scales = matrix(DType::kFP32, m, blocks),
               .b = matrix(DType::kE4M3, n, k),
               .b_scales = matrix(DType::kFP32, n / kScaleBlock, blocks),
               .d = matrix(DType::kBF16, m, n)},
              {.stream = stream});
}

void multiply_small(int device, void* stream = nullptr) {
    multiply(device, stream, 4, 256, 256);
}

ISOLATED_TEST(Engine, OneShapeRunsOnEachGpuWithAGridThatFitsIt) {
    const std::array streams = {stand_in::create_stream(0), stand_in::create_stream(1)};
    stand_in::set_thread_device(0);
    for (const int device : {0, 1, 0}) {
        record().launches.clear();
        record().maps.clear();
        multiply(device, streams.at(device), 8192, 32768, 4096);  // many tiles for each SM
        ASSERT_EQ(record().launches.size(), 1);
        const stand_in::Launch& launch = record().launches[0];
        EXPECT_EQ(launch.device, device);
        EXPECT_EQ(launch.stream, streams.at(device));
        const unsigned sms = machine().gpus.at(device).sms;
        EXPECT_TRUE(launch.ctas == sms || launch.ctas == 2 * sms) << launch.ctas << " CTAs on " << sms << " SMs";
        EXPECT_GE(record().maps.size(), 2);
        EXPECT_TRUE(std::ranges::all_of(record().maps, [&](const auto& map) { return map.device == device; }));
        EXPECT_EQ(stand_in::thread_device(), 0);
    }
}

ISOLATED_TEST(Engine, ANewThreadNeedsNoContextAndLoadsNothingAgain) {
    multiply_small(1);
    const int modules = record().loaded_modules;
    std::thread([] {
        multiply_small(1);
        EXPECT_EQ(stand_in::thread_device(), -1);
    }).join();
    ASSERT_EQ(record().launches.size(), 2);
    EXPECT_EQ(record().launches[1].device, 1);
    EXPECT_EQ(record().launches[1].kernel, record().launches[0].kernel);
    EXPECT_EQ(record().loaded_modules, modules);
}

// Its grid fills the SMs that it is given.
const stand_in::Launch& multiply_large(void* stream) {
    multiply(0, stream, 8192, 32768, 4096);
    return record().launches.back();
}

ISOLATED_TEST(Engine, ACurrentGreenContextKeepsItsStreamAndItsSms) {
    void* green = stand_in::create_context(0, 32);
    stand_in::set_thread_context(green);
    EXPECT_EQ(multiply_large(nullptr).context, green);
    EXPECT_EQ(record().launches.back().ctas, 32);
    EXPECT_EQ(multiply_large(stand_in::create_stream(0)).ctas, 132);
    EXPECT_EQ(launch::measured_gpu(cuda::DeviceScope(0, stand_in::create_stream(0))).cluster_capacity.at(2), 66);
    multiply_small(1);
    EXPECT_EQ(record().launches.back().device, 1);
    EXPECT_EQ(stand_in::thread_context(), green);
}

ISOLATED_TEST(Engine, OneShapeIsPlannedForEachStreamsOwnSms) {
    for (const int version : {12080, 13000}) {
        in_child([&] {
            jit::nvrtc();  // before the driver becomes too old for it
            machine().driver_version = version;
            stand_in::set_thread_device(0);
            for (const int sms : {32, 132, 96, 32}) {
                void* stream = sms == 132 ? nullptr : stand_in::create_stream_in(stand_in::create_context(0, sms));
                EXPECT_EQ(multiply_large(stream).ctas, sms);
            }
        });
    }
}

ISOLATED_TEST(Engine, ASmallPartitionGetsNoClusterThatItCannotHold) {
    void* stream = stand_in::create_stream_in(stand_in::create_context(0, 16));  // two SMs in each GPC
    multiply(0, stream, 4, 256, 16384);
    EXPECT_LE(record().launches.back().cluster, 2);
    multiply(0, nullptr, 4, 256, 16384);
    EXPECT_GT(record().launches.back().cluster, 2);
}

ISOLATED_TEST(Engine, AStreamOfAnyOtherContextIsRefused) {
    void* own = stand_in::create_context(0, 0);
    stand_in::set_thread_context(own);
    expect_error(ErrorKind::kInvalidArgument, {"fp8_gemm_nt: ", "default stream", "cudaSetDevice"},
                 [] { multiply_small(0); });
    for (void* stream : {stand_in::create_stream_in(own), stand_in::create_stream(1)}) {
        expect_error(ErrorKind::kInvalidArgument, {"fp8_gemm_nt: ", concat(stream), "cuda:0"},
                     [&] { multiply_small(0, stream); });
        EXPECT_EQ(stand_in::thread_context(), own);
    }
    EXPECT_TRUE(record().launches.empty());
    multiply_small(0, stand_in::create_stream(0));
    EXPECT_EQ(record().launches.size(), 1);
}

ISOLATED_TEST(Engine, AWarmCallOnTheNullStreamAsksOnlyForTheContext) {
    stand_in::set_thread_device(0);
    multiply_small(0);
    record().calls.clear();
    multiply_small(0);
    record().calls.erase("cuTensorMapEncodeTiled");
    EXPECT_EQ(record().calls, (decltype(record().calls){{"cuCtxGetCurrent", 1}, {"cuLaunchKernelEx", 1}}));
}

ISOLATED_TEST(Engine, ClusterSizesThatTheDriverRefusesAreNotUsed) {
    machine().gpus = {{.largest_cluster = 2}, {.largest_cluster = 1}};
    for (const int device : {0, 1}) {
        multiply(device, nullptr, 4, 256, 16384);
        EXPECT_EQ(launch::measured_gpu(cuda::DeviceScope(device)).cluster_capacity.at(4), 0);
    }
    EXPECT_EQ(record().launches.size(), 2);
}

ISOLATED_TEST(Engine, AGpuWithNoMemoryClockIsGivenATypicalBandwidth) {
    machine().gpus = {{}, {.memory_kilohertz = 0}};
    EXPECT_NEAR(cuda::describe(1).memory_bytes_per_us, cuda::describe(0).memory_bytes_per_us, 0.1e6);
}

// Some clouds rename a Hopper GPU, and have it report an older capability.
stand_in::GpuModel disguised_hopper() {
    return {.name = "L20X", .major = 8, .minor = 9, .disguised = true};
}

ISOLATED_TEST(Engine, AGpuWithNoKernelsGetsAClearError) {
    machine().gpus = {{.name = "T4", .major = 7, .minor = 5}};
    expect_error(ErrorKind::kUnavailable, {"fp8_gemm_nt: ", "sm_75", "sm_80 and later", "Use an A100"},
                 [] { multiply_small(0); });
    EXPECT_TRUE(record().launches.empty());
    EXPECT_EQ(counters.compiled, 0);
}

ISOLATED_TEST(Engine, ADriverThatIsOlderThanTheGpuGetsAClearError) {
    machine().driver_version = 12080;
    machine().gpus = {{.major = 12, .minor = 1}};
    expect_error(ErrorKind::kUnavailable, {"fp8_gemm_nt: ", "CUDA 12.8", "sm_121a needs 12.9", "Update the driver"},
                 [] { multiply_small(0); });
}

ISOLATED_TEST(Engine, WrongOverridesGetClearErrors) {
    set_variable("GEMMSMITH_BACKEND", "ampere");
    expect_error(ErrorKind::kInvalidArgument, {"GEMMSMITH_BACKEND", "'ampere'", "portable-sm80"},
                 [] { multiply_small(0); });
    set_variable("GEMMSMITH_BACKEND", "portable");
    set_variable("GEMMSMITH_SHARED_MEMORY_KB", "48");
    expect_error(ErrorKind::kInvalidArgument, {"GEMMSMITH_SHARED_MEMORY_KB", "'48'", "99"}, [] { multiply_small(1); });
    EXPECT_TRUE(record().launches.empty());
}

ISOLATED_TEST(Engine, AnOlderGpuGetsALaunchThatItKnows) {
    machine().gpus = {{.major = 8, .minor = 6}};
    set_variable("GEMMSMITH_SHARED_MEMORY_KB", "99");
    multiply(0, nullptr, 4, 256, 8192);
    ASSERT_EQ(record().launches.size(), 1);
    const stand_in::Launch& launch = record().launches[0];
    EXPECT_NE(launch.kernel.find("portable"), std::string::npos);
    EXPECT_FALSE(launch.dependent);
    EXPECT_EQ(launch.cluster, 1);
    EXPECT_LE(launch.shared_bytes, 99 * 1024);
    EXPECT_TRUE(record().maps.empty());
}

ISOLATED_TEST(Engine, ADisguisedGpuWorksOnceItsTargetIsGiven) {
    machine().gpus = {disguised_hopper()};
    set_variable("GEMMSMITH_ARCH", "sm_90a");
    multiply_small(0);
    EXPECT_EQ(record().launches.size(), 1);
}

ISOLATED_TEST(Engine, AFirstCallKeepsACaptureValid) {
    void* stream = stand_in::create_stream(0);
    stand_in::begin_capture(stream);
    multiply(0, stream, 4, 256, 200);  // its rows are misaligned, so it needs a workspace and two repacks too
    EXPECT_TRUE(stand_in::end_capture(stream));
    EXPECT_GT(counters.compiled, 0);
    ASSERT_EQ(record().launches.size(), 3);
    EXPECT_TRUE(std::ranges::all_of(record().launches, [&](const auto& launch) { return launch.stream == stream; }));
    ASSERT_EQ(record().allocations.size(), 1);
    EXPECT_TRUE(record().allocations[0].freed);
}

// FP4 activations with packed scales for 128 of K, which no GEMM kernel reads. A row stride of 0 broadcasts b.
void multiply_converted(std::int64_t b_row_stride) {
    const auto matrix = [](std::uintptr_t terabytes, DType dtype, std::int64_t row_stride) {
        return Matrix{reinterpret_cast<void*>(terabytes << 40), dtype, row_stride, 1};
    };
    dispatch::run({.call = "test",
                   .device = {.kind = Device::Kind::kCuda},
                   .m = 4,
                   .n = 256,
                   .k = 512,
                   .a = {matrix(1, DType::kE2M1, 256), matrix(2, DType::kInt32, 4), {DType::kE2M1, ScaleType::kUE8M0}},
                   .b = {matrix(3, DType::kE2M1, b_row_stride), matrix(4, DType::kInt32, 4), kMxFp4},
                   .d = matrix(5, DType::kBF16, 256)},
                  {});
}

ISOLATED_TEST(Engine, ConversionsAreLaunchesOfThePlanAndShareItsWorkspace) {
    stand_in::set_thread_device(0);
    for (const int b_row_stride : {256, 0, 256}) {
        record().launches.clear();
        record().allocations.clear();
        multiply_converted(b_row_stride);
        const std::size_t expansions = b_row_stride == 0 ? 2 : 1;
        ASSERT_EQ(record().launches.size(), expansions + 2);
        EXPECT_EQ(record().launches[expansions - 1].kernel, "expand_fp4_to_e4m3");
        EXPECT_EQ(record().launches[expansions].kernel, "unpack_ue8m0_scales");
        EXPECT_NE(record().launches.back().kernel.find("gemm"), std::string::npos);
        ASSERT_EQ(record().allocations.size(), 1);
        const std::size_t a_bytes = 4 * 512 + 256;  // its scales are rounded up to the workspace's alignment
        EXPECT_EQ(record().allocations[0].bytes, a_bytes + (expansions - 1) * 256 * (512 + 16 * sizeof(float)));
    }
}

ISOLATED_TEST(Engine, ListingPlansLaunchesAndAllocatesNothing) {
    stand_in::set_thread_device(0);
    launch::thread_tuning().lists = true;
    multiply_converted(256);
    EXPECT_GT(launch::thread_tuning().candidates.size(), 1);
    EXPECT_TRUE(record().launches.empty());
    EXPECT_TRUE(record().allocations.empty());
}

ISOLATED_TEST(Engine, AShapeKeepsItsLaunchAfterManyOthers) {
    multiply_small(0);
    for (int k = 272; k < 8192; k += 16) {
        multiply(0, nullptr, 4, 256, k);
    }
    multiply_small(0);
    const stand_in::Launch& first = record().launches.front();
    const stand_in::Launch& last = record().launches.back();
    EXPECT_EQ(std::tie(last.kernel, last.ctas, last.cluster, last.shared_bytes),
              std::tie(first.kernel, first.ctas, first.cluster, first.shared_bytes));
}

ISOLATED_TEST(Engine, TheLogPrintsEachProblemOnce) {
    const auto printed_by = [](const std::function<void()>& calls) {
        ::testing::internal::CaptureStderr();
        calls();
        return ::testing::internal::GetCapturedStderr();
    };
    set_variable("GEMMSMITH_LOG", "1");
    const std::string first = printed_by([] { multiply_small(0); });
    EXPECT_NE(first.find("fp8_gemm_nt 4x256x256"), std::string::npos) << first;
    EXPECT_NE(first.find(record().launches.at(0).kernel), std::string::npos) << first;
    EXPECT_EQ(printed_by([] { multiply_small(0); }), "");
    EXPECT_EQ(printed_by([] { std::thread([] { multiply_small(0); }).join(); }), "");
    EXPECT_NE(printed_by([] { multiply(0, nullptr, 3, 256, 256); }).find("3x256x256"), std::string::npos);
}

}  // namespace
}  // namespace gemmsmith::test
