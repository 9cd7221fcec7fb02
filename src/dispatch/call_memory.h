#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/call_context.h"
#include "core/tensor.h"
#include "cuda/workspace.h"

namespace gemmsmith::ops {

// Scratch on either kind of device, until the end of the scope. A failure names the call and the `contents`.
class CallMemory {
public:
    CallMemory(const char* call, const char* contents, std::int64_t bytes, Device device, const CallContext& context);

    [[nodiscard]] std::byte* data() { return on_gpu_ ? on_gpu_->data() : on_host_.data(); }

private:
    std::vector<std::byte> on_host_;
    std::optional<cuda::Workspace> on_gpu_;
};

}  // namespace gemmsmith::ops
