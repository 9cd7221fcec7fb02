// Compares our declarations of the driver and NVRTC with the toolkit's.
#include <cuda.h>
#include <gtest/gtest.h>
#include <nvrtc.h>

#include <type_traits>

#include "cuda/driver_api.h"
#include "jit/nvrtc_api.h"
#include "kernels/common/tensor_map.h"

namespace gemmsmith {
namespace {

namespace api = cuda::api;

// Whether two types are passed alike: the same size and kind, and for pointers the same of what they point to,
// unless ours leaves that open.
template <typename Ours, typename Theirs>
constexpr bool alike() {
    if constexpr (std::is_void_v<Ours>) {
        return true;
    } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
        return alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
    } else {
        return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
               std::is_class_v<Ours> == std::is_class_v<Theirs> && !std::is_floating_point_v<Theirs>;
    }
}

template <typename Ours, typename Theirs>
constexpr bool kSameCall = false;

template <typename OurResult, typename... Ours, typename TheirResult, typename... Theirs>
constexpr bool kSameCall<OurResult(Ours...), TheirResult(Theirs...)> = alike<OurResult, TheirResult>() &&
                                                                       (alike<Ours, Theirs>() && ...);

#define EXPECT_SAME_VALUE(ours, theirs) EXPECT_EQ(static_cast<int>(ours), static_cast<int>(theirs))

TEST(Declarations, DriverFunctions) {
    using namespace api;
#define EXPECT_SAME_CALL(name, ...) EXPECT_TRUE((kSameCall<Result(__VA_ARGS__), decltype(name)>)) << #name;
    GEMMSMITH_DRIVER_FUNCTIONS(EXPECT_SAME_CALL)
#if CUDA_VERSION >= 13000
    GEMMSMITH_GREEN_CONTEXT_FUNCTIONS(EXPECT_SAME_CALL)
#endif
#undef EXPECT_SAME_CALL
    EXPECT_TRUE((kSameCall<GetProcAddress, decltype(cuGetProcAddress_v2)>));
    EXPECT_TRUE((kSameCall<DriverGetVersion, decltype(cuDriverGetVersion)>));
    EXPECT_FALSE((kSameCall<Result(std::size_t*), decltype(cuDriverGetVersion)>));
}

TEST(Declarations, DriverConstants) {
    EXPECT_SAME_VALUE(api::kSuccess, CUDA_SUCCESS);
    EXPECT_SAME_VALUE(api::kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT_SAME_VALUE(api::kNotInitialized, CUDA_ERROR_NOT_INITIALIZED);
    EXPECT_SAME_VALUE(api::kNoDevice, CUDA_ERROR_NO_DEVICE);
    EXPECT_SAME_VALUE(api::kNoBinaryForGpu, CUDA_ERROR_NO_BINARY_FOR_GPU);
    EXPECT_SAME_VALUE(api::kInvalidClusterSize, CUDA_ERROR_INVALID_CLUSTER_SIZE);
    EXPECT_EQ(api::kPerThreadStream, reinterpret_cast<std::uintptr_t>(CU_STREAM_PER_THREAD));
    EXPECT_SAME_VALUE(api::kMultiprocessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    EXPECT_SAME_VALUE(api::kMemoryClockKilohertz, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
    EXPECT_SAME_VALUE(api::kMemoryBusBits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
    EXPECT_SAME_VALUE(api::kL2Bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
    EXPECT_SAME_VALUE(api::kCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    EXPECT_SAME_VALUE(api::kCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    EXPECT_SAME_VALUE(api::kMaxSharedBytesPerBlock, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    EXPECT_SAME_VALUE(api::kMaxDynamicSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    EXPECT_SAME_VALUE(api::kSharedCarveoutPercent, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT);
    EXPECT_SAME_VALUE(api::kClusterDimension, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
    EXPECT_SAME_VALUE(api::kProgrammaticSerialization, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    EXPECT_SAME_VALUE(api::kUint8, CU_TENSOR_MAP_DATA_TYPE_UINT8);
    EXPECT_SAME_VALUE(api::kTensorFloat32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32);
    EXPECT_SAME_VALUE(api::kInt32, CU_TENSOR_MAP_DATA_TYPE_INT32);
    EXPECT_SAME_VALUE(api::kFloat16, CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
    EXPECT_SAME_VALUE(api::kFloat32, CU_TENSOR_MAP_DATA_TYPE_FLOAT32);
    EXPECT_SAME_VALUE(api::kBfloat16, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
    EXPECT_SAME_VALUE(api::kLookUpLegacyStream, CU_GET_PROC_ADDRESS_LEGACY_STREAM);
    EXPECT_SAME_VALUE(api::kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
    EXPECT_SAME_VALUE(api::kCaptureStatusNone, CU_STREAM_CAPTURE_STATUS_NONE);
    EXPECT_SAME_VALUE(api::kPoolReleaseThreshold, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
    EXPECT_SAME_VALUE(api::kAllocationPinned, CU_MEM_ALLOCATION_TYPE_PINNED);
    EXPECT_SAME_VALUE(api::kLocationDevice, CU_MEM_LOCATION_TYPE_DEVICE);
}

TEST(Declarations, DriverStructs) {
    EXPECT_EQ(sizeof(api::LaunchAttribute), sizeof(CUlaunchAttribute));
    EXPECT_EQ(offsetof(api::LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
    EXPECT_EQ(sizeof(api::LaunchConfig), sizeof(CUlaunchConfig));
    EXPECT_EQ(offsetof(api::LaunchConfig, block), offsetof(CUlaunchConfig, blockDimX));
    EXPECT_EQ(offsetof(api::LaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
    EXPECT_EQ(offsetof(api::LaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
    EXPECT_EQ(offsetof(api::LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs));
    EXPECT_EQ(offsetof(api::LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
    EXPECT_EQ(sizeof(api::PoolProperties), sizeof(CUmemPoolProps));
    EXPECT_EQ(offsetof(api::PoolProperties, location_type), offsetof(CUmemPoolProps, location.type));
    EXPECT_EQ(offsetof(api::PoolProperties, device), offsetof(CUmemPoolProps, location.id));
    EXPECT_EQ(sizeof(TensorMap), sizeof(CUtensorMap));
#if CUDA_VERSION >= 13000
    EXPECT_SAME_VALUE(api::kSmResource, CU_DEV_RESOURCE_TYPE_SM);
    EXPECT_EQ(sizeof(api::SmResource), sizeof(CUdevResource));
    EXPECT_EQ(offsetof(api::SmResource, sms), offsetof(CUdevResource, sm.smCount));
    EXPECT_EQ(offsetof(api::SmResource, coscheduled_sms), offsetof(CUdevResource, sm.smCoscheduledAlignment));
#endif
}

TEST(Declarations, Nvrtc) {
    using namespace jit::api;
#define EXPECT_SAME_CALL(result, name, ...) EXPECT_TRUE((kSameCall<result(__VA_ARGS__), decltype(name)>)) << #name;
    GEMMSMITH_NVRTC_FUNCTIONS(EXPECT_SAME_CALL)
#undef EXPECT_SAME_CALL
    EXPECT_SAME_VALUE(kSuccess, NVRTC_SUCCESS);
    EXPECT_SAME_VALUE(kOutOfMemory, NVRTC_ERROR_OUT_OF_MEMORY);
    EXPECT_SAME_VALUE(kInvalidOption, NVRTC_ERROR_INVALID_OPTION);
    EXPECT_SAME_VALUE(kBuiltinsFailure, NVRTC_ERROR_BUILTIN_OPERATION_FAILURE);
}

}  // namespace
}  // namespace gemmsmith
