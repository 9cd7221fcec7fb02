// The part of the CUDA driver's interface that we use, as of CUDA 12.0, so that the build needs no toolkit.
// tests/cpp/runtime/declarations_test.cpp compares it with cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gemmsmith::cuda::api {

constexpr int kVersion = 12000;  // selects the signatures below, and is the oldest driver that works
constexpr int kFirstWithGreenContexts = 12040;

using Result = int;
using Handle = void*;  // a context, module, function, stream or pool
using DevicePointer = unsigned long long;

enum Status : Result {
    kSuccess = 0,
    kOutOfMemory = 2,
    kNotInitialized = 3,
    kNoDevice = 100,
    kNoBinaryForGpu = 209,
    kInvalidClusterSize = 912,
};

enum DeviceAttribute : int {
    kMultiprocessorCount = 16,
    kMemoryClockKilohertz = 36,
    kMemoryBusBits = 37,
    kL2Bytes = 38,
    kCapabilityMajor = 75,
    kCapabilityMinor = 76,
    kMaxSharedBytesPerBlock = 97,
};

enum FunctionAttribute : int { kMaxDynamicSharedBytes = 8, kSharedCarveoutPercent = 9 };
enum LaunchAttributeId : int { kClusterDimension = 4, kProgrammaticSerialization = 6 };
enum TensorMapType : int {
    kUint8 = 0,
    kInt32 = 3,
    kFloat16 = 6,
    kFloat32 = 7,
    kBfloat16 = 9,
    kTensorFloat32 = 11,
    kPaddedFp4 = 14,
};

constexpr std::uint64_t kLookUpLegacyStream = 1;  // a null stream means the legacy default stream
constexpr std::uintptr_t kPerThreadStream = 2;    // the last of the handles that mean a default stream
constexpr int kSmResource = 1;
constexpr int kCaptureModeRelaxed = 2;
constexpr int kCaptureStatusNone = 0;
constexpr int kPoolReleaseThreshold = 4;
constexpr int kAllocationPinned = 1;
constexpr int kLocationDevice = 1;

struct LaunchAttribute {
    LaunchAttributeId id;
    alignas(8) unsigned value[16];
};

struct LaunchConfig {
    unsigned grid[3];
    unsigned block[3];
    unsigned shared_bytes;
    Handle stream;
    LaunchAttribute* attributes;
    unsigned attribute_count;
};

struct PoolProperties {
    int allocation_type;
    int handle_types;
    int location_type;
    int device;
    void* security_attributes;
    unsigned char reserved[64];
};

struct alignas(8) SmResource {
    int type;
    unsigned char reserved[92];
    unsigned sms;
    unsigned smallest_partition;
    unsigned coscheduled_sms;
    unsigned char unused[36];
};

using GetProcAddress = Result(const char* name, void** function, int version, std::uint64_t flags, int* status);
using DriverGetVersion = Result(int* version);

// Calls `ENTRY(name, parameters...)` for each function. They all return a Result.
#define GEMMSMITH_DRIVER_FUNCTIONS(ENTRY)                                                                             \
    ENTRY(cuInit, unsigned flags)                                                                                     \
    ENTRY(cuGetErrorName, Result result, const char** name)                                                           \
    ENTRY(cuGetErrorString, Result result, const char** text)                                                         \
    ENTRY(cuDeviceGetCount, int* count)                                                                               \
    ENTRY(cuDeviceGet, int* device, int ordinal)                                                                      \
    ENTRY(cuDeviceGetName, char* name, int capacity, int device)                                                      \
    ENTRY(cuDeviceGetAttribute, int* value, DeviceAttribute attribute, int device)                                    \
    ENTRY(cuDevicePrimaryCtxRetain, Handle* context, int device)                                                      \
    ENTRY(cuCtxGetCurrent, Handle* context)                                                                           \
    ENTRY(cuCtxGetDevice, int* device)                                                                                \
    ENTRY(cuCtxPushCurrent, Handle context)                                                                           \
    ENTRY(cuCtxPopCurrent, Handle* context)                                                                           \
    ENTRY(cuModuleLoadData, Handle* module, const void* image)                                                        \
    ENTRY(cuModuleUnload, Handle module)                                                                              \
    ENTRY(cuModuleGetFunction, Handle* function, Handle module, const char* name)                                     \
    ENTRY(cuFuncSetAttribute, Handle function, FunctionAttribute attribute, int value)                                \
    ENTRY(cuLaunchKernelEx, const LaunchConfig* config, Handle function, void** parameters, void** extra)             \
    ENTRY(cuOccupancyMaxActiveClusters, int* clusters, Handle function, const LaunchConfig* config)                   \
    ENTRY(cuOccupancyMaxActiveBlocksPerMultiprocessor, int* blocks, Handle function, int threads,                     \
          std::size_t shared_bytes)                                                                                   \
    ENTRY(cuTensorMapEncodeTiled, void* map, TensorMapType type, std::uint32_t rank, void* data,                      \
          const std::uint64_t* shape, const std::uint64_t* byte_strides, const std::uint32_t* box,                    \
          const std::uint32_t* element_strides, int interleave, int swizzle, int l2_promotion, int out_of_range_fill) \
    ENTRY(cuThreadExchangeStreamCaptureMode, int* mode)                                                               \
    ENTRY(cuStreamGetCtx, Handle stream, Handle* context)                                                             \
    ENTRY(cuStreamIsCapturing, Handle stream, int* status)                                                            \
    ENTRY(cuStreamSynchronize, Handle stream)                                                                         \
    ENTRY(cuMemcpyDtoHAsync, void* to, DevicePointer from, std::size_t bytes, Handle stream)                          \
    ENTRY(cuMemsetD8Async, DevicePointer memory, unsigned char value, std::size_t bytes, Handle stream)               \
    ENTRY(cuMemPoolCreate, Handle* pool, const PoolProperties* properties)                                            \
    ENTRY(cuMemPoolSetAttribute, Handle pool, int attribute, void* value)                                             \
    ENTRY(cuMemAllocFromPoolAsync, DevicePointer* memory, std::size_t bytes, Handle pool, Handle stream)              \
    ENTRY(cuMemFreeAsync, DevicePointer memory, Handle stream)

// These are null before kFirstWithGreenContexts.
#define GEMMSMITH_GREEN_CONTEXT_FUNCTIONS(ENTRY)             \
    ENTRY(cuStreamGetGreenCtx, Handle stream, Handle* green) \
    ENTRY(cuGreenCtxGetDevResource, Handle green, SmResource* resource, int type)

struct Functions {
#define GEMMSMITH_DECLARE(name, ...) Result (*name)(__VA_ARGS__) = nullptr;
    GEMMSMITH_DRIVER_FUNCTIONS(GEMMSMITH_DECLARE)
    GEMMSMITH_GREEN_CONTEXT_FUNCTIONS(GEMMSMITH_DECLARE)
#undef GEMMSMITH_DECLARE
};

}  // namespace gemmsmith::cuda::api
