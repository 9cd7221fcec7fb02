#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <string_view>
#include <utility>

#include "cubin.h"
#include "cuda/driver_api.h"
#include "stand_in.h"

namespace stand_in {
namespace {

using namespace gemmsmith::cuda::api;

enum Refusal : Result {
    kInvalidValue = 1,
    kStubLibrary = 34,
    kInvalidDevice = 101,
    kInvalidImage = 200,
    kInvalidContext = 201,
    kInvalidHandle = 400,
    kNotFound = 500,
    kLaunchFailed = 719,
    kNotSupported = 801,
    kCaptureUnsupported = 900,
};

constexpr int kFirstHandle = 100;           // so that a device's number, passed in place of its handle, is caught
constexpr int kReservedSharedBytes = 1024;  // for each CTA
constexpr int kMostBoxBytes = 233472;

struct Context {
    int device;
    int green_sms = 0;
    bool has_own_modules = false;
};

struct Module {
    int device;
    Cubin cubin;
};

struct Function {
    int device;
    std::string name;
    KernelInfo info;
    unsigned max_shared_bytes = 48 * 1024;
};

struct Stream {
    Context* context;
    bool capturing = false;
    bool spoiled = false;
};

struct Pool {
    int device;
    std::uint64_t keeps_bytes = 0;
};

struct Copy {
    void* to;
    const void* from;
    std::size_t bytes;
    Handle stream;
};

struct State {
    std::mutex mutex;
    Machine machine;
    Record record;
    pid_t initialised_by = 0;
    std::map<int, Context> contexts;
    std::deque<Context> other_contexts;
    std::deque<Module> modules;
    std::deque<Function> functions;
    std::deque<Stream> streams;
    std::deque<Pool> pools;
    std::vector<Copy> queued_copies;
    std::map<void*, std::size_t> live_memory;  // to its index in record.allocations
    std::string failure;
};

State state;  // NOLINT(bugprone-throwing-static-initialization)
thread_local std::vector<Context*> context_stack;
thread_local int capture_mode = 0;

const GpuModel* gpu_of(int handle) {
    const auto index = static_cast<std::size_t>(handle - kFirstHandle);
    return index < state.machine.gpus.size() ? &state.machine.gpus[index] : nullptr;
}

Context* primary_context(int device) {
    return &state.contexts.try_emplace(device, Context{device}).first->second;
}

Context* context_of(Handle stream) {
    return stream == nullptr ? static_cast<Context*>(thread_context()) : static_cast<Stream*>(stream)->context;
}

int device_of(Handle stream) {
    return context_of(stream) == nullptr ? -1 : context_of(stream)->device;
}

bool is_capturing(Handle stream) {
    return stream != nullptr && static_cast<Stream*>(stream)->capturing;
}

// The rule for calls that need a context, and that a capture in the global mode forbids.
Result check_unsafe_call() {
    if (thread_device() < 0) {
        return kInvalidContext;
    }
    Result result = kSuccess;
    for (Stream& stream : state.streams) {
        if (stream.capturing && capture_mode != kCaptureModeRelaxed) {
            stream.spoiled = true;
            result = kCaptureUnsupported;
        }
    }
    return result;
}

Result read_launch(const LaunchConfig& config, const Function& function, Launch& launch) {
    if (thread_device() < 0) {
        return kInvalidContext;
    }
    if (function.device != thread_device() || function.device != device_of(config.stream) ||
        context_of(config.stream)->has_own_modules) {
        return kInvalidHandle;
    }
    launch = {.kernel = function.name,
              .device = function.device,
              .stream = config.stream,
              .context = context_of(config.stream),
              .ctas = config.grid[0] * config.grid[1] * config.grid[2],
              .threads = config.block[0] * config.block[1] * config.block[2],
              .shared_bytes = config.shared_bytes,
              .grid = std::to_array(config.grid),
              .block = std::to_array(config.block)};
    for (unsigned i = 0; i < config.attribute_count; ++i) {
        const LaunchAttribute& attribute = config.attributes[i];
        if (attribute.id == kClusterDimension) {
            launch.cluster = attribute.value[0] * attribute.value[1] * attribute.value[2];
            launch.cluster_shape = {attribute.value[0], attribute.value[1], attribute.value[2]};
        } else if (attribute.id == kProgrammaticSerialization) {
            launch.dependent = attribute.value[0] != 0;
        } else {
            return kInvalidValue;
        }
    }
    if (launch.ctas == 0 || launch.ctas >= 1U << 31 || launch.threads == 0 ||
        launch.threads > function.info.max_threads || launch.shared_bytes > function.max_shared_bytes) {
        return kInvalidValue;
    }
    if (launch.cluster == 0 || launch.cluster > state.machine.gpus[launch.device].largest_cluster ||
        launch.ctas % launch.cluster != 0) {
        return kInvalidClusterSize;
    }
    return kSuccess;
}

int max_ctas_per_sm(const Function& function, std::size_t threads, std::size_t shared_bytes) {
    const std::size_t on_sm = state.machine.gpus[function.device].shared_bytes_per_cta + kReservedSharedBytes;
    const std::size_t of_cta = shared_bytes + function.info.static_shared_bytes + kReservedSharedBytes;
    return static_cast<int>(std::min({function.info.max_ctas_per_sm, 2048 / threads, on_sm / of_cta}));
}

int max_resident_clusters(const Function& function, const Launch& launch) {
    const GpuModel& gpu = state.machine.gpus[launch.device];
    const int green_sms = static_cast<Context*>(launch.context)->green_sms;
    const int sms = green_sms > 0 ? green_sms : gpu.sms;
    const int ctas_per_sm = max_ctas_per_sm(function, launch.threads, launch.shared_bytes);
    if (launch.cluster == 1) {
        return sms * ctas_per_sm;
    }
    // Pairs of SMs are assigned to the GPCs round-robin, and a cluster must fit in one GPC.
    int clusters = 0;
    for (int gpc = 0; gpc < gpu.gpcs; ++gpc) {
        clusters += 2 * ((sms / 2 + gpc) / gpu.gpcs) * ctas_per_sm / static_cast<int>(launch.cluster);
    }
    return clusters;
}

// 0 for a type that is not modelled.
unsigned element_bits(int type) {
    constexpr int kDenseFp4 = 13;
    constexpr int kPaddedFp4 = 14;
    const std::map<int, unsigned> bits = {{kUint8, 8},     {kInt32, 32},         {kFloat16, 16}, {kFloat32, 32},
                                          {kBfloat16, 16}, {kTensorFloat32, 32}, {kDenseFp4, 4}, {kPaddedFp4, 4}};
    return bits.contains(type) ? bits.at(type) : 0;
}

bool is_valid(const Map& map) {
    if (map.element_bits == 0 || map.swizzle < 0 || map.swizzle > 3 || map.l2_promotion < 0 || map.l2_promotion > 3) {
        return false;
    }
    const std::uint64_t row_bytes = std::uint64_t{map.box[0]} * map.element_bits / 8;
    std::uint64_t box_bits = map.element_bits;
    for (const std::uint32_t side : map.box) {
        box_bits *= side;
    }
    return reinterpret_cast<std::uintptr_t>(map.data) % 16 == 0 &&
           std::ranges::all_of(map.shape, [](auto size) { return size >= 1 && size <= 1ULL << 32; }) &&
           std::ranges::all_of(map.byte_strides, [](auto step) { return step % 16 == 0 && step < 1ULL << 40; }) &&
           std::ranges::all_of(map.box, [](auto side) { return side >= 1 && side <= 256; }) && row_bytes % 16 == 0 &&
           (map.swizzle == 0 || row_bytes <= 16U << map.swizzle) && box_bits / 8 <= kMostBoxBytes;
}

void finish_copies(Handle stream) {
    std::erase_if(state.queued_copies, [&](const Copy& copy) {
        if (copy.stream == stream) {
            std::memcpy(copy.to, copy.from, copy.bytes);
        }
        return copy.stream == stream;
    });
}

// ---- The driver's functions. They run one at a time, through `enter` below.

Result cuInit(unsigned /*flags*/) {
    if (state.machine.gpus.empty()) {
        return kNoDevice;
    }
    if (state.initialised_by == 0) {
        state.initialised_by = getpid();
    }
    return state.initialised_by == getpid() ? kSuccess : kNotInitialized;
}

Result cuGetErrorName(Result result, const char** name) {
    const std::map<Result, const char*> names = {{kInvalidValue, "CUDA_ERROR_INVALID_VALUE"},
                                                 {kOutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY"},
                                                 {kNotInitialized, "CUDA_ERROR_NOT_INITIALIZED"},
                                                 {kInvalidDevice, "CUDA_ERROR_INVALID_DEVICE"},
                                                 {kInvalidImage, "CUDA_ERROR_INVALID_IMAGE"},
                                                 {kInvalidContext, "CUDA_ERROR_INVALID_CONTEXT"},
                                                 {kNoBinaryForGpu, "CUDA_ERROR_NO_BINARY_FOR_GPU"},
                                                 {kInvalidHandle, "CUDA_ERROR_INVALID_HANDLE"},
                                                 {kNotFound, "CUDA_ERROR_NOT_FOUND"},
                                                 {kLaunchFailed, "CUDA_ERROR_LAUNCH_FAILED"},
                                                 {kCaptureUnsupported, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"},
                                                 {kInvalidClusterSize, "CUDA_ERROR_INVALID_CLUSTER_SIZE"}};
    *name = names.contains(result) ? names.at(result) : nullptr;
    return *name == nullptr ? Result{kInvalidValue} : kSuccess;
}

Result cuGetErrorString(Result result, const char** text) {
    *text = result == kLaunchFailed ? state.failure.c_str() : "refused by the stand-in driver";
    return kSuccess;
}

Result cuDeviceGetCount(int* count) {
    *count = static_cast<int>(state.machine.gpus.size());
    return kSuccess;
}

Result cuDeviceGet(int* device, int ordinal) {
    *device = kFirstHandle + ordinal;
    return gpu_of(*device) == nullptr ? Result{kInvalidDevice} : kSuccess;
}

Result cuDeviceGetName(char* name, int capacity, int device) {
    if (gpu_of(device) == nullptr) {
        return kInvalidDevice;
    }
    std::snprintf(name, capacity, "%s", gpu_of(device)->name.c_str());
    return kSuccess;
}

Result cuDeviceGetAttribute(int* value, DeviceAttribute attribute, int device) {
    const GpuModel* gpu = gpu_of(device);
    if (gpu == nullptr) {
        return kInvalidDevice;
    }
    const std::map<int, int> values = {{kMultiprocessorCount, gpu->sms},
                                       {kMemoryClockKilohertz, gpu->memory_kilohertz},
                                       {kMemoryBusBits, 5120},
                                       {kL2Bytes, 50 << 20},
                                       {kCapabilityMajor, gpu->major},
                                       {kCapabilityMinor, gpu->minor},
                                       {kMaxSharedBytesPerBlock, gpu->shared_bytes_per_cta}};
    if (!values.contains(attribute)) {
        return kInvalidValue;
    }
    *value = values.at(attribute);
    return kSuccess;
}

Result cuDevicePrimaryCtxRetain(Handle* context, int device) {
    if (gpu_of(device) == nullptr) {
        return kInvalidDevice;
    }
    *context = primary_context(device - kFirstHandle);
    return kSuccess;
}

Result cuCtxGetCurrent(Handle* context) {
    *context = thread_context();
    return kSuccess;
}

Result cuCtxGetDevice(int* device) {
    *device = kFirstHandle + thread_device();
    return context_stack.empty() ? Result{kInvalidContext} : kSuccess;
}

Result cuCtxPushCurrent(Handle context) {
    if (context == nullptr) {
        return kInvalidValue;
    }
    context_stack.push_back(static_cast<Context*>(context));
    return kSuccess;
}

Result cuCtxPopCurrent(Handle* context) {
    if (context_stack.empty()) {
        return kInvalidContext;
    }
    *context = context_stack.back();
    context_stack.pop_back();
    return kSuccess;
}

Result cuModuleLoadData(Handle* module, const void* image) {
    if (const Result result = check_unsafe_call()) {
        return result;
    }
    if (thread_context() != primary_context(thread_device())) {
        return kInvalidContext;  // not modelled: such a module might end with its context
    }
    Simulator* simulator = state.machine.simulator;
    const std::optional<Cubin> cubin = simulator != nullptr ? simulator->load(image) : read_cubin(image);
    if (!cubin) {
        return kInvalidImage;
    }
    const GpuModel& gpu = state.machine.gpus[thread_device()];
    if (cubin->capability / 10 != (gpu.disguised ? 9 : gpu.major)) {
        return kNoBinaryForGpu;
    }
    *module = &state.modules.emplace_back(Module{thread_device(), *cubin});
    ++state.record.loaded_modules;
    return kSuccess;
}

Result cuModuleUnload(Handle /*module*/) {
    --state.record.loaded_modules;
    return check_unsafe_call();
}

Result cuModuleGetFunction(Handle* function, Handle module, const char* name) {
    const Module& owner = *static_cast<Module*>(module);
    if (!owner.cubin.kernels.contains(name)) {
        return kNotFound;
    }
    *function = &state.functions.emplace_back(Function{owner.device, name, owner.cubin.kernels.at(name)});
    return check_unsafe_call();
}

Result cuFuncSetAttribute(Handle handle, FunctionAttribute attribute, int value) {
    Function& function = *static_cast<Function*>(handle);
    const std::size_t room = state.machine.gpus[function.device].shared_bytes_per_cta;
    if (attribute == kMaxDynamicSharedBytes && value >= 0 && value + function.info.static_shared_bytes <= room) {
        function.max_shared_bytes = value;
    } else if (attribute != kSharedCarveoutPercent || value < -1 || value > 100) {
        return kInvalidValue;
    }
    return check_unsafe_call();
}

Result cuLaunchKernelEx(const LaunchConfig* config, Handle handle, void** parameters, void** /*extra*/) {
    const Function& function = *static_cast<Function*>(handle);
    Launch launch;
    if (const Result result = read_launch(*config, function, launch)) {
        return result;
    }
    if (state.machine.simulator != nullptr) {
        finish_copies(launch.stream);
        state.machine.simulator->run(function.info, launch, parameters, max_resident_clusters(function, launch));
        return kSuccess;
    }
    launch.parameters.assign(static_cast<const char*>(parameters[0]), function.info.parameter_bytes);
    state.record.launches.push_back(std::move(launch));
    return kSuccess;
}

Result cuOccupancyMaxActiveClusters(int* clusters, Handle function, const LaunchConfig* config) {
    Launch launch;
    if (const Result result = read_launch(*config, *static_cast<Function*>(function), launch)) {
        return result;
    }
    *clusters = max_resident_clusters(*static_cast<Function*>(function), launch);
    return kSuccess;
}

Result cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Handle handle, int threads, std::size_t shared_bytes) {
    const Function& function = *static_cast<Function*>(handle);
    if (function.device != thread_device()) {
        return kInvalidContext;
    }
    if (threads <= 0) {
        return kInvalidValue;
    }
    *blocks = shared_bytes > function.max_shared_bytes ? 0 : max_ctas_per_sm(function, threads, shared_bytes);
    return kSuccess;
}

Result cuTensorMapEncodeTiled(void* encoded, TensorMapType type, std::uint32_t rank, void* data,
                              const std::uint64_t* shape, const std::uint64_t* byte_strides, const std::uint32_t* box,
                              const std::uint32_t* element_strides, int interleave, int swizzle, int l2_promotion,
                              int out_of_range_fill) {
    if (thread_device() < 0) {
        return kInvalidContext;
    }
    // Element strides, interleaving and filling with NaN are not modelled, so they are refused.
    if (reinterpret_cast<std::uintptr_t>(encoded) % 128 != 0 || rank < 1 || rank > 5 || interleave != 0 ||
        out_of_range_fill != 0 || std::count(element_strides, element_strides + rank, 1) != rank) {
        return kInvalidValue;
    }
    const Map map = {.device = thread_device(),
                     .type = type,
                     .data = data,
                     .shape = {shape, shape + rank},
                     .byte_strides = {byte_strides, byte_strides + rank - 1},
                     .box = {box, box + rank},
                     .swizzle = swizzle,
                     .l2_promotion = l2_promotion,
                     .element_bits = element_bits(type)};
    if (!is_valid(map)) {
        return kInvalidValue;
    }
    if (state.machine.simulator != nullptr) {
        state.machine.simulator->encode(map, encoded);
        return kSuccess;
    }
    const std::array<std::uint64_t, 16> content = {state.record.maps.size()};
    std::memcpy(encoded, content.data(), sizeof(content));
    state.record.maps.push_back(map);
    return kSuccess;
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
    std::swap(*mode, capture_mode);
    return kSuccess;
}

Result cuStreamGetCtx(Handle stream, Handle* context) {
    *context = context_of(stream);
    if (*context == nullptr) {
        return kInvalidContext;
    }
    return context_of(stream)->green_sms > 0 && state.machine.driver_version < 13000 ? Result{kNotSupported} : kSuccess;
}

Result cuStreamGetGreenCtx(Handle stream, Handle* green) {
    Context* context = context_of(stream);
    *green = context != nullptr && context->green_sms > 0 ? context : nullptr;
    return context == nullptr ? Result{kInvalidContext} : kSuccess;
}

Result cuGreenCtxGetDevResource(Handle green, SmResource* resource, int type) {
    *resource = {.type = type, .sms = static_cast<unsigned>(static_cast<Context*>(green)->green_sms)};
    return type == kSmResource ? Result{kSuccess} : kInvalidValue;
}

Result cuStreamIsCapturing(Handle stream, int* status) {
    *status = is_capturing(stream) ? 1 : kCaptureStatusNone;
    return device_of(stream) < 0 ? Result{kInvalidContext} : kSuccess;
}

Result cuStreamSynchronize(Handle stream) {
    if (is_capturing(stream)) {
        static_cast<Stream*>(stream)->spoiled = true;
        return kCaptureUnsupported;
    }
    finish_copies(stream);
    return check_unsafe_call();
}

Result cuMemcpyDtoHAsync(void* to, DevicePointer from, std::size_t bytes, Handle stream) {
    state.queued_copies.push_back({to, reinterpret_cast<const void*>(from), bytes, stream});
    return device_of(stream) < 0 ? Result{kInvalidContext} : kSuccess;
}

Result cuMemPoolCreate(Handle* pool, const PoolProperties* properties) {
    if (properties->allocation_type != kAllocationPinned || properties->location_type != kLocationDevice ||
        gpu_of(kFirstHandle + properties->device) == nullptr) {
        return kInvalidValue;
    }
    *pool = &state.pools.emplace_back(Pool{properties->device});
    return check_unsafe_call();
}

Result cuMemPoolSetAttribute(Handle pool, int attribute, void* value) {
    if (attribute != kPoolReleaseThreshold) {
        return kInvalidValue;
    }
    static_cast<Pool*>(pool)->keeps_bytes = *static_cast<std::uint64_t*>(value);
    return kSuccess;
}

Result cuMemAllocFromPoolAsync(DevicePointer* memory, std::size_t bytes, Handle handle, Handle stream) {
    if (const Result result = is_capturing(stream) ? kSuccess : check_unsafe_call()) {
        return result;
    }
    if (bytes > state.machine.largest_allocation) {
        return kOutOfMemory;
    }
    const Pool& pool = *static_cast<Pool*>(handle);
    void* address = std::aligned_alloc(256, (bytes + 255) / 256 * 256);
    state.live_memory[address] = state.record.allocations.size();
    state.record.allocations.push_back({pool.device, stream, bytes, pool.keeps_bytes});
    *memory = reinterpret_cast<DevicePointer>(address);
    if (state.machine.simulator != nullptr) {
        state.machine.simulator->allocate(address, bytes);
    }
    return kSuccess;
}

template <typename Value>
Result fill(DevicePointer memory, Value value, std::size_t count, Handle stream) {
    if (state.machine.simulator != nullptr) {
        finish_copies(stream);
        state.machine.simulator->fill(reinterpret_cast<void*>(memory), value, sizeof(Value), count);
    } else if (!state.live_memory.contains(reinterpret_cast<void*>(memory))) {
        return kInvalidValue;
    }
    return kSuccess;
}

constexpr auto cuMemsetD8Async = fill<unsigned char>;
constexpr auto cuMemsetD32Async = fill<unsigned>;

Result cuMemFreeAsync(DevicePointer memory, Handle stream) {
    if (const Result result = is_capturing(stream) ? kSuccess : check_unsafe_call()) {
        return result;
    }
    const auto live = state.live_memory.find(reinterpret_cast<void*>(memory));
    // Nothing here orders two streams, so a free on another stream would be a race.
    if (live == state.live_memory.end() || state.record.allocations[live->second].stream != stream) {
        return kInvalidValue;
    }
    state.record.allocations[live->second].freed = true;
    if (state.machine.simulator != nullptr) {
        finish_copies(stream);
        state.machine.simulator->free(live->first);
    }
    std::free(live->first);
    state.live_memory.erase(live);
    return kSuccess;
}

template <auto Implementation>
const char* function_name = "";

template <auto Implementation, typename... Arguments>
Result enter(Arguments... arguments) {
    const std::lock_guard lock(state.mutex);
    const std::string name = function_name<Implementation>;
    ++state.record.calls[name];
    if (state.initialised_by != getpid() && name != "cuInit" && !name.starts_with("cuGetError")) {
        return kNotInitialized;
    }
    try {
        return Implementation(arguments...);
    } catch (const Failure& failure) {
        state.failure = failure.text;
        return kLaunchFailed;
    }
}

template <auto Implementation, typename... Arguments>
void* address_of(Result (* /*deduces the arguments*/)(Arguments...), const char* name) {
    function_name<Implementation> = name;
    return reinterpret_cast<void*>(&enter<Implementation, Arguments...>);
}

}  // namespace

Machine& machine() {
    return state.machine;
}

Record& record() {
    return state.record;
}

void* create_stream(int device) {
    const std::lock_guard lock(state.mutex);
    return &state.streams.emplace_back(Stream{primary_context(device)});
}

void* create_context(int device, int green_sms) {
    const std::lock_guard lock(state.mutex);
    return &state.other_contexts.emplace_back(Context{device, green_sms, green_sms == 0});
}

void* create_stream_in(void* context) {
    const std::lock_guard lock(state.mutex);
    return &state.streams.emplace_back(Stream{static_cast<Context*>(context)});
}

void* thread_context() {
    return context_stack.empty() ? nullptr : context_stack.back();
}

void set_thread_context(void* context) {
    context_stack = {static_cast<Context*>(context)};
}

void begin_capture(void* stream) {
    const std::lock_guard lock(state.mutex);
    static_cast<Stream*>(stream)->capturing = true;
}

bool end_capture(void* stream) {
    const std::lock_guard lock(state.mutex);
    static_cast<Stream*>(stream)->capturing = false;
    return !std::exchange(static_cast<Stream*>(stream)->spoiled, false);
}

int thread_device() {
    return context_stack.empty() ? -1 : context_stack.back()->device;
}

void set_thread_device(int device) {
    const std::lock_guard lock(state.mutex);
    cuInit(0);
    context_stack = {primary_context(device)};
}

extern "C" [[gnu::visibility("default")]] Result cuDriverGetVersion(int* version) {
    *version = state.machine.driver_version;
    return *version == 0 ? Result{kStubLibrary} : kSuccess;
}

extern "C" [[gnu::visibility("default")]] Result cuGetProcAddress_v2(const char* name, void** function, int version,
                                                                     std::uint64_t /*flags*/, int* /*status*/) {
    const std::lock_guard lock(state.mutex);
    *function = nullptr;  // for an unknown name, this and success
#define STAND_IN_OFFER(offered, ...)                                                    \
    if (std::string_view(name) == #offered && state.machine.missing_function != name) { \
        *function = address_of<offered>(Functions().offered, #offered);                 \
    }
    GEMMSMITH_DRIVER_FUNCTIONS(STAND_IN_OFFER)
    if (version >= kFirstWithGreenContexts) {
        GEMMSMITH_GREEN_CONTEXT_FUNCTIONS(STAND_IN_OFFER)
    }
#undef STAND_IN_OFFER
    if (std::string_view(name) == "cuMemsetD32Async") {
        *function = address_of<cuMemsetD32Async>(cuMemsetD32Async, "cuMemsetD32Async");
    }
    return version > state.machine.driver_version ? Result{kInvalidValue} : kSuccess;
}

}  // namespace stand_in
