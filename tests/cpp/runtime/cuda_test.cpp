// src/cuda against the stand-in driver.
#include <array>
#include <cstring>
#include <thread>

#include "core/settings.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/kernel.h"
#include "cuda/stream.h"
#include "cuda/tensor_map.h"
#include "cuda/workspace.h"
#include "jit/cache.h"
#include "jit/cache_folders.h"
#include "stand_in/stand_in.h"
#include "support.h"

namespace gemmsmith::test {
namespace {

using stand_in::machine;
using stand_in::record;

constexpr int kSharedBytes = 200000;
constexpr TinyParameters kParameters = {.output = nullptr, .value = 0x123456789a};

cuda::Kernel load_tiny(int device) {
    return {device, jit::find_or_compile(tiny_kernel(), cuda::target_of(device)).cubin, "tiny", kSharedBytes};
}

ISOLATED_TEST(Driver, IsNotInitialisedAtStartOrToReadItsVersion) {
    EXPECT_EQ(cuda::driver_version(), 13000);
    EXPECT_TRUE(record().calls.empty());
    const LibraryReport report = cuda::driver_report();
    EXPECT_EQ(report.problem, "");
    EXPECT_EQ(report.version, "13.0");
    EXPECT_TRUE(report.path.ends_with("libcuda.so.1"));
}

ISOLATED_TEST(Driver, NamesEachProblemAndWorksOnceItIsGone) {
    const auto expect_problem = [](const stand_in::Machine& broken, std::string_view problem, std::string_view fix) {
        machine() = broken;
        EXPECT_EQ(cuda::device_count(), 0);
        expect_error(ErrorKind::kUnavailable, {problem, fix}, [] { cuda::DeviceScope(0); });
    };
    expect_problem({.driver_version = 0}, "is a stub", "LD_LIBRARY_PATH");
    expect_problem({.driver_version = 11080}, "CUDA 11.8", "525");
    expect_problem({.missing_function = "cuLaunchKernelEx"}, "lacks cuLaunchKernelEx", "525");
    expect_problem({.gpus = {}}, "sees no GPU", "CUDA_VISIBLE_DEVICES");
    machine() = {.driver_version = 12000};
    EXPECT_EQ(cuda::device_count(), 2);
}

ISOLATED_TEST(Driver, AChildForkedAfterACompileStillHasItsGpus) {
    jit::find_or_compile(tiny_kernel(), kTarget);
    in_child([] { EXPECT_EQ(cuda::device_count(), 2); });
}

ISOLATED_TEST(Driver, AChildForkedAfterInitialisationGetsAClearErrorAndCanCompile) {
    const cuda::DeviceScope scope(0);
    in_child([] {
        expect_error(ErrorKind::kUnavailable, {"forked", "'spawn'"}, [] { cuda::DeviceScope(0); });
        EXPECT_EQ(cuda::device_count(), 0);
        EXPECT_TRUE(jit::find_or_compile(tiny_kernel(), kTarget).compiled);
    });
    EXPECT_EQ(cuda::device_count(), 2);
}

ISOLATED_TEST(Driver, TheForkErrorIsAsClearWhenAnotherLibraryInitialised) {
    stand_in::set_thread_device(0);
    in_child([] { expect_error(ErrorKind::kUnavailable, {"forked", "'spawn'"}, [] { cuda::DeviceScope(0); }); });
}

ISOLATED_TEST(Driver, ACuda12DriverNeverGetsANewerCompiler) {
    machine().driver_version = 12080;
    if (jit::nvrtc_report().problem.empty()) {
        EXPECT_EQ(jit::nvrtc().version.major, 12);
    } else {
        expect_error(ErrorKind::kUnavailable, {"too new", "nvidia-cuda-nvrtc-cu12"}, jit::nvrtc);
    }
}

ISOLATED_TEST(Driver, AWarmedCacheGivesTheNewestCubinThatTheDriverLoads) {
    set_variable("GEMMSMITH_NO_COMPILE", "1");
    const auto store = [](jit::CompilerVersion version) {
        jit::write_entry(jit::cache_folders(), {jit::entry_stem(tiny_kernel(), kTarget), version}, concat(version));
    };
    const auto find = [] { return jit::find_or_compile(tiny_kernel(), kTarget).cubin; };
    machine().driver_version = 12080;
    store({13, 0});
    expect_error(ErrorKind::kUnavailable, {"NVRTC 13.0 is too new"}, find);
    store({12, 9});
    store({12, 4});
    EXPECT_EQ(find(), "12.9");
    machine().driver_version = 13000;
    EXPECT_EQ(find(), "13.0");
}

ISOLATED_TEST(Device, EachHasItsOwnDescription) {
    EXPECT_EQ(cuda::describe(1).sms, 114);
    const Gpu& gpu = cuda::describe(0);
    EXPECT_EQ(gpu.sms, 132);
    EXPECT_EQ(gpu.shared_bytes_per_cta, 232448);
    EXPECT_EQ(gpu.l2_bytes, 50 << 20);
    EXPECT_NEAR(gpu.memory_bytes_per_us, 3.35e6, 0.01e6);  // an H100's 3.35 TB/s
    EXPECT_EQ(record().calls["cuDevicePrimaryCtxRetain"], 0);
    for (const int device : {-1, 2, 1000}) {
        expect_error(ErrorKind::kInvalidArgument, {concat("no cuda:", device), "sees 2"},
                     [&] { cuda::describe(device); });
    }
}

ISOLATED_TEST(Device, TheTargetFollowsTheCapabilityAndNotTheName) {
    machine().gpus = {{.name = "NVIDIA L20X"},
                      {.name = "NVIDIA H100", .major = 8, .minor = 9},
                      {.name = "", .major = 12, .minor = 0}};
    EXPECT_EQ(cuda::describe(0).name, "NVIDIA L20X");
    EXPECT_EQ(cuda::target_of(0), "sm_90a");
    EXPECT_EQ(cuda::target_of(1), "sm_89");
    EXPECT_EQ(cuda::target_of(2), "sm_120a");
}

ISOLATED_TEST(Device, TheVariableOverridesTheTargetAndIsChecked) {
    machine().gpus = {{.major = 8, .minor = 9}};
    set_variable("GEMMSMITH_ARCH", "9.0");
    expect_error(ErrorKind::kInvalidArgument, {"GEMMSMITH_ARCH", "'9.0'", "sm_90a"}, [] { cuda::target_of(0); });
    set_variable("GEMMSMITH_ARCH", "sm_90a");
    EXPECT_EQ(cuda::target_of(0), "sm_90a");
}

ISOLATED_TEST(Device, AScopeSwitchesOnlyWhenItMustAndSwitchesBack) {
    EXPECT_EQ(cuda::current_device(), 0);
    stand_in::set_thread_device(1);
    EXPECT_EQ(cuda::current_device(), 1);
    {
        const cuda::DeviceScope same(1);
        EXPECT_EQ(record().calls["cuCtxPushCurrent"], 0);
        const cuda::DeviceScope other(0);
        EXPECT_EQ(stand_in::thread_device(), 0);
    }
    EXPECT_EQ(stand_in::thread_device(), 1);
}

ISOLATED_TEST(Kernel, RunsOnOneGpuAndThenTheOther) {
    for (const int device : {0, 1}) {
        const cuda::DeviceScope scope(device);
        void* stream = stand_in::create_stream(device);
        load_tiny(device).launch(
            {.ctas = 6, .threads = 256, .cluster = device + 1, .shared_bytes = kSharedBytes, .dependent = device == 1},
            &kParameters, stream);
        const stand_in::Launch& launch = record().launches.at(device);
        EXPECT_EQ(launch.device, device);
        EXPECT_EQ(launch.stream, stream);
        EXPECT_EQ(launch.ctas, 6);
        EXPECT_EQ(launch.threads, 256);
        EXPECT_EQ(launch.cluster, device + 1);
        EXPECT_EQ(launch.shared_bytes, kSharedBytes);
        EXPECT_EQ(launch.dependent, device == 1);
        EXPECT_EQ(launch.parameters, std::string(reinterpret_cast<const char*>(&kParameters), sizeof(kParameters)));
    }
    EXPECT_EQ(counters.compiled, 1);
    EXPECT_EQ(counters.loaded, 2);
    EXPECT_EQ(counters.launches, 2);
}

ISOLATED_TEST(Kernel, RunsFromANewThreadAndLeavesItWithNoContext) {
    const cuda::Kernel kernel = load_tiny(1);
    std::jthread([&] {
        {
            const cuda::DeviceScope scope(1);
            kernel.launch({}, &kParameters, nullptr);
        }
        EXPECT_EQ(stand_in::thread_device(), -1);
    }).join();
    EXPECT_EQ(record().launches.at(0).device, 1);
}

ISOLATED_TEST(Kernel, AWarmLaunchMakesTwoDriverCalls) {
    stand_in::set_thread_device(0);
    const cuda::Kernel kernel = load_tiny(0);
    record().calls.clear();
    const cuda::DeviceScope scope(0);
    cuda::describe(0);
    cuda::target_of(0);
    const cuda::Workspace none(0, 0, {});
    kernel.launch({}, &kParameters, nullptr);
    EXPECT_EQ(record().calls, (decltype(record().calls){{"cuCtxGetCurrent", 1}, {"cuLaunchKernelEx", 1}}));
}

ISOLATED_TEST(Kernel, AFirstCallWorksDuringCapture) {
    void* stream = stand_in::create_stream(0);
    stand_in::begin_capture(stream);
    {
        const cuda::DeviceScope scope(0);
        const cuda::Workspace workspace(1024, 0, {.stream = stream});
        load_tiny(0).launch({}, &kParameters, stream);
    }
    EXPECT_TRUE(stand_in::end_capture(stream));
    EXPECT_EQ(record().launches.size(), 1);
    int mode = 0;
    cuda::driver().cuThreadExchangeStreamCaptureMode(&mode);
    EXPECT_EQ(mode, 0) << "the thread was left in the relaxed mode";
}

ISOLATED_TEST(Kernel, ARefusedLaunchNamesTheKernelTheShapeAndTheError) {
    const cuda::DeviceScope scope(0);
    const cuda::Kernel kernel = load_tiny(0);
    const auto expect_refusal = [&](const cuda::LaunchShape& shape, std::string_view error) {
        expect_error(ErrorKind::kInternal, {error, "tiny", concat(shape)},
                     [&] { kernel.launch(shape, &kParameters, nullptr); });
    };
    expect_refusal({.ctas = 5, .cluster = 2}, "CUDA_ERROR_INVALID_CLUSTER_SIZE");
    expect_refusal({.shared_bytes = kSharedBytes + 1}, "CUDA_ERROR_INVALID_VALUE");
    expect_refusal({.threads = 257}, "CUDA_ERROR_INVALID_VALUE");
    const cuda::DeviceScope other(1);
    expect_refusal({}, "CUDA_ERROR_INVALID_HANDLE");
    EXPECT_EQ(counters.launches, 0);
}

ISOLATED_TEST(Kernel, AFailedLoadIsExplainedAndLeavesNothingLoaded) {
    set_variable("GEMMSMITH_ARCH", "sm_80");
    const std::string cubin = jit::find_or_compile(tiny_kernel(), kTarget).cubin;
    expect_error(ErrorKind::kInternal, {"absent", "CUDA_ERROR_NOT_FOUND"},
                 [&] { cuda::Kernel(0, cubin, "absent", 0); });
    expect_error(ErrorKind::kInternal, {"300000 bytes"}, [&] { cuda::Kernel(0, cubin, "tiny", 300000); });
    expect_error(ErrorKind::kUnavailable, {"capability 9.0", "GEMMSMITH_ARCH"}, [] { load_tiny(0); });
    EXPECT_EQ(record().loaded_modules, 0);
    EXPECT_EQ(counters.loaded, 0);
}

ISOLATED_TEST(Kernel, CountsTheClustersThatFit) {
    const cuda::DeviceScope scope(0);
    const cuda::Kernel kernel = load_tiny(0);
    const auto count = [&](int cluster, int shared_bytes) {
        return kernel.max_active_clusters({.threads = 256, .cluster = cluster, .shared_bytes = shared_bytes}, scope);
    };
    EXPECT_EQ(count(1, kSharedBytes), 132);
    EXPECT_EQ(count(1, kSharedBytes / 2), 264);
    EXPECT_EQ(count(2, kSharedBytes), 66);
    EXPECT_EQ(count(8, kSharedBytes), 16);
}

alignas(16) constexpr std::array<char, 32> kTensor{};
const cuda::TensorMapSpec kSpec = {
    .data = kTensor.data(), .shape = {200, 77, 5}, .byte_strides = {1024, 1ULL << 33}, .box = {16, 64, 1}};

ISOLATED_TEST(TensorMap, ReachesTheDriverAsSpecified) {
    const cuda::DeviceScope scope(1);
    struct alignas(128) {
        TensorMap padding;
        char shift;
        TensorMap map;  // aligned to 64 bytes but not to 128
    } parameters;
    cuda::TensorMapSpec spec = kSpec;
    const std::vector<std::pair<DType, int>> types = {{DType::kE4M3, 0}, {DType::kE5M2, 0}, {DType::kBF16, 9},
                                                      {DType::kFP16, 6}, {DType::kFP32, 7}, {DType::kInt32, 3}};
    for (const auto& [dtype, code] : types) {
        spec.dtype = dtype;
        new (&parameters.map) TensorMap(cuda::encode(spec));
        EXPECT_EQ(parameters.map.opaque[0], record().maps.size() - 1);
        EXPECT_EQ(record().maps.back().type, code);
    }
    const stand_in::Map map = record().maps.back();
    EXPECT_EQ(map.data, kTensor.data());
    EXPECT_EQ(map.shape, (std::vector<std::uint64_t>{200, 77, 5}));
    EXPECT_EQ(map.byte_strides, (std::vector<std::uint64_t>{1024, 1ULL << 33}));
    EXPECT_EQ(map.box, (std::vector<std::uint32_t>{16, 64, 1}));
    spec = kSpec;
    for (int code = 0; code < 4; ++code) {
        spec.swizzle_bytes = std::array{0, 32, 64, 128}[code];
        spec.l2_promotion_bytes = std::array{256, 128, 64, 0}[code];
        cuda::encode(spec);
        EXPECT_EQ(record().maps.back().swizzle, code);
        EXPECT_EQ(record().maps.back().l2_promotion, 3 - code);
    }
}

ISOLATED_TEST(TensorMap, ARefusalPrintsTheSpecification) {
    const cuda::DeviceScope scope(0);
    std::vector<cuda::TensorMapSpec> specs(7, kSpec);
    specs[0].data = kTensor.data() + 8;
    specs[1].byte_strides[0] = 200;
    specs[2].shape[1] = 0;
    specs[3].box[1] = 257;
    specs[4].box[0] = 24;
    specs[5].box[0] = 256;
    specs[6].swizzle_bytes = 48;
    for (const cuda::TensorMapSpec& spec : specs) {
        expect_error(ErrorKind::kInternal, {concat(spec), "float8_e4m3fn", "shape [200, "},
                     [&] { cuda::encode(spec); });
    }
    EXPECT_TRUE(record().maps.empty());
    EXPECT_TRUE(concat(kSpec).ends_with(
        ", shape [200, 77, 5], byte strides [1024, 8589934592], box [16, 64, 1], swizzle 128, L2 promotion 256}"));
}

ISOLATED_TEST(Workspace, ComesFromOnePoolForEachDeviceInStreamOrder) {
    for (const int device : {0, 1, 0}) {
        void* stream = stand_in::create_stream(device);
        {
            const cuda::Workspace workspace(1000, device, {.stream = stream});
            std::memset(workspace.data(), 1, 1000);
            EXPECT_FALSE(record().allocations.back().freed);
        }
        const stand_in::Allocation& allocation = record().allocations.back();
        EXPECT_EQ(allocation.device, device);
        EXPECT_EQ(allocation.stream, stream);
        EXPECT_GT(allocation.pool_keeps_bytes, 0);
        EXPECT_TRUE(allocation.freed);
    }
    EXPECT_EQ(record().calls["cuMemPoolCreate"], 2);
    EXPECT_EQ(counters.workspace_bytes, 3000);
    expect_error(ErrorKind::kOutOfMemory, {"2147483648 bytes", "cuda:1"}, [] { cuda::Workspace(1ULL << 31, 1, {}); });
}

ISOLATED_TEST(Workspace, DoesNotSpoilAnotherStreamsCapture) {
    void* captured = stand_in::create_stream(0);
    stand_in::begin_capture(captured);
    EXPECT_NE(cuda::Workspace(256, 0, {.stream = stand_in::create_stream(0)}).data(), nullptr);
    EXPECT_TRUE(stand_in::end_capture(captured));
    EXPECT_TRUE(record().allocations.at(0).freed);
}

ISOLATED_TEST(Workspace, UsesTheCallersAllocatorAndChecksIt) {
    struct Lender {
        std::byte* offer;
        std::vector<void*> returned;
    };
    alignas(256) std::array<std::byte, 512> memory{};
    Lender lender = {.offer = memory.data()};
    const auto allocate = [](void* user, std::size_t bytes, int device, void* stream) -> void* {
        EXPECT_EQ(bytes, 100);
        EXPECT_EQ(device, 1);
        EXPECT_EQ(stream, user);
        return static_cast<Lender*>(user)->offer;
    };
    const auto release = [](void* user, void* address, int, void*) {
        static_cast<Lender*>(user)->returned.push_back(address);
    };
    const CallContext context = {.stream = &lender, .allocator = {allocate, release, &lender}};
    EXPECT_EQ(cuda::Workspace(0, 1, context).data(), nullptr);
    EXPECT_EQ(cuda::Workspace(100, 1, context).data(), memory.data());
    lender.offer = memory.data() + 16;
    expect_error(ErrorKind::kInvalidArgument, {"aligned to 256"}, [&] { cuda::Workspace(100, 1, context); });
    lender.offer = nullptr;
    expect_error(ErrorKind::kOutOfMemory, {"100 bytes"}, [&] { cuda::Workspace(100, 1, context); });
    EXPECT_EQ(lender.returned, (std::vector<void*>{memory.data(), memory.data() + 16}));
    EXPECT_TRUE(record().calls.empty());
}

ISOLATED_TEST(Stream, CopiesToTheHostExceptDuringCapture) {
    const cuda::DeviceScope scope(0);
    void* stream = stand_in::create_stream(0);
    const std::array on_device = {1, 2, 3};
    std::array<int, 3> on_host{};
    const auto copy = [&] { cuda::copy_to_host(on_host.data(), on_device.data(), sizeof(on_host), stream); };
    stand_in::begin_capture(stream);
    EXPECT_TRUE(cuda::is_capturing(stream));
    expect_error(ErrorKind::kInvalidArgument, {"captured"}, copy);
    EXPECT_TRUE(stand_in::end_capture(stream));
    EXPECT_FALSE(cuda::is_capturing(stream));
    copy();
    EXPECT_EQ(on_host, on_device);
}

}  // namespace
}  // namespace gemmsmith::test
