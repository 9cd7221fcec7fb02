#include "cuda/workspace.h"

#include <cstdint>

#include "core/settings.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/per_device.h"

namespace gemmsmith::cuda {
namespace {

constexpr std::uintptr_t kAlignment = 256;
// At each synchronisation the pool frees what it holds beyond this. The device's default pool keeps nothing, and
// its settings are the application's, so we have our own.
constexpr std::uint64_t kKeptBytes = std::uint64_t{256} << 20;

constinit PerDevice<api::Handle> pools;

api::Handle create_pool(int device) {
    const api::PoolProperties properties = {
        .allocation_type = api::kAllocationPinned, .location_type = api::kLocationDevice, .device = device};
    api::Handle pool = nullptr;
    check(driver().cuMemPoolCreate(&pool, &properties), "create a memory pool on cuda:", device,
          " (allocator callbacks avoid the need for one)");
    std::uint64_t kept_bytes = kKeptBytes;
    check(driver().cuMemPoolSetAttribute(pool, api::kPoolReleaseThreshold, &kept_bytes),
          "set up the memory pool on cuda:", device);
    return pool;
}

void* take_from_pool(std::size_t bytes, int device, void* stream) {
    const DeviceScope scope(device, stream);
    const RelaxedCapture relaxed;
    api::Handle pool = pools.get(device, [&] { return create_pool(device); });
    api::DevicePointer memory = 0;
    check(driver().cuMemAllocFromPoolAsync(&memory, bytes, pool, stream), "allocate ", bytes,
          " bytes of scratch memory on cuda:", device);
    return reinterpret_cast<void*>(memory);
}

void return_to_pool(void* memory, int device, void* stream) noexcept {
    try {
        const DeviceScope scope(device, stream);
        const RelaxedCapture relaxed;
        driver().cuMemFreeAsync(reinterpret_cast<api::DevicePointer>(memory), stream);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
        // The context is lost, and its memory with it. The next call reports that.
    }
}

void return_to_caller(void* memory, int device, const CallContext& context) {
    if (context.allocator.release != nullptr) {
        context.allocator.release(context.allocator.user, memory, device, context.stream);
    }
}

void* take_from_caller(std::size_t bytes, int device, const CallContext& context, Workspace::Need need) {
    void* memory = context.allocator.allocate(context.allocator.user, bytes, device, context.stream);
    if (memory == nullptr && need == Workspace::Need::kRequired) {
        fail(ErrorKind::kOutOfMemory, "the allocator could not provide ", bytes,
             " bytes of scratch memory on cuda:", device, ". Free some GPU memory.");
    }
    if (reinterpret_cast<std::uintptr_t>(memory) % kAlignment != 0) {
        const std::string address = concat(memory);
        return_to_caller(memory, device, context);
        fail(ErrorKind::kInvalidArgument, "the allocator returned ", address,
             ", but scratch memory must be aligned to ", kAlignment, " bytes.");
    }
    return memory;
}

}  // namespace

Workspace::Workspace(std::size_t bytes, int device, const CallContext& context, Need need)
    : device_(device), context_(context) {
    const bool from_caller = context.allocator.allocate != nullptr;
    if (bytes == 0 || (need == Need::kOptional && !from_caller)) {
        return;
    }
    data_ = static_cast<std::byte*>(from_caller ? take_from_caller(bytes, device, context, need)
                                                : take_from_pool(bytes, device, context.stream));
    if (data_ != nullptr) {
        counters.workspace_bytes.fetch_add(static_cast<std::int64_t>(bytes), std::memory_order_relaxed);
    }
}

Workspace::~Workspace() {
    if (data_ == nullptr) {
        return;
    }
    if (context_.allocator.allocate != nullptr) {
        return_to_caller(data_, device_, context_);
    } else {
        return_to_pool(data_, device_, context_.stream);
    }
}

}  // namespace gemmsmith::cuda
