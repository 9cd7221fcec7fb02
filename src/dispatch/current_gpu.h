#pragma once

#include <optional>

#include "cuda/device.h"

namespace gemmsmith::dispatch {

// The SMs of the calling thread's current GPU. Empty on a machine without one.
inline std::optional<int> current_gpu_sms() {
    return cuda::device_count() > 0 ? std::optional(cuda::describe(cuda::current_device()).sms) : std::nullopt;
}

}  // namespace gemmsmith::dispatch
