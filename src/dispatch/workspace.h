#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <optional>
#include <vector>

#include "core/call_context.h"
#include "core/error.h"
#include "core/tensor.h"
#include "cuda/workspace.h"

namespace gemmsmith::dispatch {

// A call's workspace on the CPU or on a GPU, held until the end of the scope. `call` and `contents` are for messages.
class Workspace {
public:
    Workspace(const char* call, const char* contents, std::int64_t bytes, Device device, const CallContext& context) {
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

    [[nodiscard]] std::byte* data() { return on_gpu_ ? on_gpu_->data() : on_host_.data(); }

private:
    std::vector<std::byte> on_host_;
    std::optional<cuda::Workspace> on_gpu_;
};

}  // namespace gemmsmith::dispatch
