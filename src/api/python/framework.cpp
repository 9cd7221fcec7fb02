#include "api/python/framework.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <cstdint>

namespace gemmsmith::python {
namespace {

void* address_of(const DLManagedTensorVersioned& buffer) {
    return static_cast<std::byte*>(buffer.dl_tensor.data) + buffer.dl_tensor.byte_offset;
}

// A failed allocation is reported by the code that asked for it, which knows what the memory was for.
void ignore_error(void* /*context*/, const char* /*kind*/, const char* /*message*/) {}

}  // namespace

Framework::Framework(Device device) {
    if (device.kind != Device::Kind::kCuda) {
        return;
    }
    context_.stream = TVMFFIEnvGetStream(kDLCUDA, device.ordinal);
    allocator_ = TVMFFIEnvGetDLPackManagedTensorAllocator();
    if (allocator_ != nullptr) {
        context_.allocator = {.allocate = allocate, .release = release, .user = this};
    }
}

void Framework::Deleter::operator()(DLManagedTensorVersioned* buffer) const {
    if (buffer->deleter != nullptr) {
        buffer->deleter(buffer);
    }
}

// The framework allocates for its current stream, which is the call's, and needs no GIL to do so.
void* Framework::allocate(void* user, std::size_t bytes, int device, void* /*stream*/) {
    auto& self = *static_cast<Framework*>(user);
    auto size = static_cast<std::int64_t>(bytes);
    DLTensor prototype{.device = {kDLCUDA, device}, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size};
    DLManagedTensorVersioned* allocated = nullptr;
    if (self.allocator_(&prototype, &allocated, nullptr, ignore_error) != 0 || allocated == nullptr) {
        return nullptr;
    }
    self.buffers_.push_back(Buffer(allocated));
    return address_of(*allocated);
}

void Framework::release(void* user, void* memory, int /*device*/, void* /*stream*/) {
    std::erase_if(static_cast<Framework*>(user)->buffers_,
                  [memory](const Buffer& buffer) { return address_of(*buffer) == memory; });
}

}  // namespace gemmsmith::python
