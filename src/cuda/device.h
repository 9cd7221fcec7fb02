// The GPUs of this process. The driver is opened on first use.
#pragma once

#include <string>
#include <string_view>

#include "core/gpu.h"

namespace gemmsmith::cuda {

// 0 when there is no driver or no GPU. Never throws. It initialises CUDA, which a forked child then cannot use.
int device_count();

// The device of this thread's context, or 0 when it has none.
int current_device();

// Read once for each device. `cluster_capacity` is left empty, since only a loaded kernel can measure it.
// On the portable backend, GEMMSMITH_SHARED_MEMORY_KB limits `shared_bytes_per_block`.
const Gpu& describe(int device);

// The compiler's target for the device, such as "sm_90a". GEMMSMITH_ARCH, read once for each device, overrides it.
const std::string& target_of(int device);

// The target for what the GPU reports.
std::string target_for(const Gpu& gpu);

// GEMMSMITH_ARCH, or "" when it is unset. Throws Error unless it has a target's form. Needs no driver.
std::string target_override();

// Whether the text has the form of "sm_89", "sm_90a" or "sm_100f".
bool is_target(std::string_view text);

// Makes the device's primary context current on this thread until the end of the scope.
class DeviceScope {
public:
    explicit DeviceScope(int device);
    ~DeviceScope();
    DeviceScope(const DeviceScope&) = delete;
    DeviceScope& operator=(const DeviceScope&) = delete;

private:
    bool pushed_ = false;
};

}  // namespace gemmsmith::cuda
