#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "core/call_context.h"
#include "core/tensor.h"

namespace gemmsmith::python {

// The calling framework's current stream and its allocator, which tvm-ffi sets on this thread for one call.
// Where the framework lends no allocator, the context has none and workspaces come from the driver.
// A temporary lives long enough: `ops::gemm(call, arguments, Framework(device).context())`.
class Framework {
public:
    explicit Framework(Device device);
    Framework(const Framework&) = delete;
    Framework& operator=(const Framework&) = delete;

    [[nodiscard]] const CallContext& context() const { return context_; }

private:
    struct Deleter {
        void operator()(DLManagedTensorVersioned* buffer) const;
    };
    using Buffer = std::unique_ptr<DLManagedTensorVersioned, Deleter>;

    static void* allocate(void* user, std::size_t bytes, int device, void* stream);
    static void release(void* user, void* memory, int device, void* stream);

    CallContext context_;
    DLPackManagedTensorAllocator allocator_ = nullptr;
    std::vector<Buffer> buffers_;
};

}  // namespace gemmsmith::python
