#include "dispatch/call_memory.h"

#include <new>

#include "core/error.h"

namespace gemmsmith::ops {

CallMemory::CallMemory(const char* call, const char* contents, std::int64_t bytes, Device device,
                       const CallContext& context) {
    try {
        if (device.kind == Device::Kind::kCpu) {
            on_host_.resize(bytes);
        } else {
            on_gpu_.emplace(bytes, device.ordinal, context);
        }
    } catch (const Error& error) {
        fail(error.kind(), call, ": ", error.what());
    } catch (const std::bad_alloc&) {
        fail(ErrorKind::kOutOfMemory, call, ": there is no room for ", bytes, " bytes of ", contents,
             ". Split the call into smaller ones.");
    }
}

}  // namespace gemmsmith::ops
