#include "cuda/device.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>

#include "core/os/environment.h"
#include "cuda/driver.h"
#include "cuda/instruction_set.h"
#include "cuda/per_device.h"

namespace gemmsmith::cuda {
namespace {

constinit Lazy<int> visible_count;
constinit PerDevice<Gpu> descriptions;
constinit PerDevice<std::string> targets;
constinit PerDevice<api::Handle> primary_contexts;

int count_devices() {
    const api::Functions& functions = driver();
    return visible_count.get([&] {
        int count = 0;
        check(functions.cuDeviceGetCount(&count), "count the GPUs");
        return std::min(count, kMaxDevices);
    });
}

int handle_of(int device) {
    int handle = 0;
    check(driver().cuDeviceGet(&handle, device), "find cuda:", device);
    return handle;
}

std::string choose_target(const Gpu& gpu) {
    const std::string target = target_override();
    return target.empty() ? target_for(gpu) : target;
}

// GEMMSMITH_SHARED_MEMORY_KB lets one GPU stand in for a smaller one. Only the portable kernels can do with less.
int limited_shared_bytes(const Gpu& gpu) {
    constexpr int kFewestKilobytes = 99;  // of any GPU that has kernels
    const std::string text = environment_text("GEMMSMITH_SHARED_MEMORY_KB");
    if (text.empty() || instruction_set_for(choose_target(gpu)).uses_tma_and_clusters()) {
        return gpu.shared_bytes_per_cta;
    }
    int kilobytes = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), kilobytes);
    if (error != std::errc{} || *end != '\0' || kilobytes < kFewestKilobytes) {
        fail(ErrorKind::kInvalidArgument, "GEMMSMITH_SHARED_MEMORY_KB is '", text, "'. Set it to an integer from ",
             kFewestKilobytes, " up, or unset it.");
    }
    return static_cast<int>(std::min<std::int64_t>(gpu.shared_bytes_per_cta, std::int64_t{1024} * kilobytes));
}

Gpu read_description(int device) {
    const int handle = handle_of(device);
    const auto attribute = [&](api::DeviceAttribute which) {
        int value = 0;
        check(driver().cuDeviceGetAttribute(&value, which, handle), "read attribute ", which, " of cuda:", device);
        return value;
    };
    std::array<char, 256> name{};
    check(driver().cuDeviceGetName(name.data(), name.size() - 1, handle), "read the name of cuda:", device);
    const double transfers_per_us = 2 * (attribute(api::kMemoryClockKilohertz) / 1000.0);  // double data rate
    Gpu gpu{.name = name.data(),
            .major = attribute(api::kCapabilityMajor),
            .minor = attribute(api::kCapabilityMinor),
            .sms = attribute(api::kMultiprocessorCount),
            .shared_bytes_per_cta = attribute(api::kMaxSharedBytesPerBlock),
            .l2_bytes = attribute(api::kL2Bytes),
            .memory_bytes_per_us = transfers_per_us * attribute(api::kMemoryBusBits) / 8};
    gpu.shared_bytes_per_cta = limited_shared_bytes(gpu);
    if (gpu.memory_bytes_per_us <= 0) {
        // Some virtual and integrated GPUs report no memory clock or bus, so assume an H100's 25 GB/s for each SM.
        gpu.memory_bytes_per_us = 25e3 * gpu.sms;
    }
    return gpu;
}

api::Handle current_context() {
    api::Handle context = nullptr;
    check(driver().cuCtxGetCurrent(&context), "read this thread's context");
    return context;
}

api::Handle primary_context(int device) {
    return primary_contexts.get(device, [&] {
        const RelaxedCapture relaxed;
        api::Handle context = nullptr;
        check(driver().cuDevicePrimaryCtxRetain(&context, handle_of(device)), "open a context on cuda:", device);
        return context;
    });
}

// Needs a current context.
int current_handle() {
    int handle = 0;
    check(driver().cuCtxGetDevice(&handle), "read this thread's device");
    return handle;
}

// Empty unless the stream is a green context's. The null stream is the current context's.
std::optional<Partition> partition_of(void* stream) {
    api::Handle green = nullptr;
    if (driver().cuStreamGetGreenCtx != nullptr) {
        check(driver().cuStreamGetGreenCtx(stream, &green), "find the context of stream ", stream);
    }
    if (green == nullptr) {
        return std::nullopt;
    }
    api::SmResource resource{};
    check(driver().cuGreenCtxGetDevResource(green, &resource, api::kSmResource), "count the SMs of stream ", stream);
    return Partition{.sms = static_cast<int>(resource.sms),
                     .coscheduled_sms = static_cast<int>(resource.coscheduled_sms)};
}

// Before CUDA 13, this query fails for a green context's stream.
bool belongs_to(api::Handle context, void* stream) {
    api::Handle owner = nullptr;
    return driver().cuStreamGetCtx(stream, &owner) == api::kSuccess && owner == context;
}

}  // namespace

void require_device(int device) {
    const int count = count_devices();
    if (device < 0 || device >= count) [[unlikely]] {
        fail(ErrorKind::kInvalidArgument, "there is no cuda:", device, ": this process sees ", count,
             " GPU(s), numbered from 0. Check the device number and CUDA_VISIBLE_DEVICES.");
    }
}

int device_count() {
    try {
        return count_devices();
    } catch (const Error&) {
        return 0;
    }
}

int current_device() {
    const int count = device_count();
    if (count <= 1 || current_context() == nullptr) {
        return 0;
    }
    const int handle = current_handle();
    for (int device = 0; device < count; ++device) {
        if (handle_of(device) == handle) {
            return device;
        }
    }
    fail(ErrorKind::kUnavailable, "this thread's GPU is not among the first ", count,
         ". Choose fewer with CUDA_VISIBLE_DEVICES.");
}

const Gpu& describe(int device) {
    return descriptions.get(device, [&] { return read_description(device); });
}

std::string target_for(const Gpu& gpu) {
    // From Hopper on, the tensor-core instructions exist only in the "a" targets.
    return concat("sm_", gpu.major, gpu.minor, gpu.major >= 9 ? "a" : "");
}

bool is_target(std::string_view text) {
    if (!text.starts_with("sm_")) {
        return false;
    }
    text.remove_prefix(3);
    if (text.ends_with('a') || text.ends_with('f')) {
        text.remove_suffix(1);
    }
    return (text.size() == 2 || text.size() == 3) && text.find_first_not_of("0123456789") == std::string_view::npos;
}

std::string target_override() {
    std::string target = environment_text("GEMMSMITH_ARCH");
    if (!target.empty() && !is_target(target)) {
        fail(ErrorKind::kInvalidArgument, "GEMMSMITH_ARCH is '", target,
             "', which is not a compiler target. Set it to one such as sm_90a, or unset it.");
    }
    return target;
}

const std::string& target_of(int device) {
    return targets.get(device, [&] { return choose_target(describe(device)); });
}

PrimaryScope::PrimaryScope(int device) {
    api::Handle primary = primary_context(device);
    if (current_context() != primary) {
        check(driver().cuCtxPushCurrent(primary), "switch to cuda:", device);
        pushed_ = true;
    }
}

PrimaryScope::~PrimaryScope() {
    if (pushed_) {
        api::Handle popped = nullptr;
        driver().cuCtxPopCurrent(&popped);
    }
}

DeviceScope::DeviceScope(int device, void* stream) : device_(device), stream_(stream) {
    api::Handle primary = primary_context(device);
    const bool is_default_stream = reinterpret_cast<std::uintptr_t>(stream) <= api::kPerThreadStream;
    if (api::Handle current = current_context(); current != primary) {
        const bool is_on_device = current != nullptr && current_handle() == handle_of(device);
        const std::optional<Partition> green = is_on_device ? partition_of(nullptr) : std::nullopt;
        if (is_default_stream && is_on_device && !green) {
            fail(ErrorKind::kInvalidArgument, "the default stream is that of this thread's context on cuda:", device,
                 ", which is neither the primary context nor a green one. Make the primary context current, as "
                 "cudaSetDevice does, and allocate the tensors there.");
        }
        if (!green) {
            primary_.emplace(device);
        } else if (is_default_stream) {
            partition_ = green;
        }
    }
    if (!is_default_stream && !belongs_to(primary, stream)) [[unlikely]] {
        partition_ = partition_of(stream);
        if (!partition_) {
            fail(ErrorKind::kInvalidArgument, "stream ", stream,
                 " belongs to neither the primary context of cuda:", device,
                 " nor a green one. Pass a stream of the tensors' GPU, such as cudaStreamCreate makes.");
        }
    }
}

}  // namespace gemmsmith::cuda
