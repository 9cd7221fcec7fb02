// The GPUs of this process. The driver is opened on first use.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>

#include "core/gpu.h"

namespace gemmsmith::cuda {

// 0 when there is no driver or no GPU. Never throws. It initialises CUDA, which a forked child then cannot use.
int device_count();

// The device of this thread's context, or 0 when it has none.
int current_device();

// Read once for each device. `cluster_capacity` is left empty, since only a loaded kernel can measure it.
// Where all kernels are portable, GEMMSMITH_SHARED_MEMORY_KB limits `shared_bytes_per_cta`.
const Gpu& describe(int device);

// The compiler's target for the device, such as "sm_90a". GEMMSMITH_ARCH, read once for each device, overrides it.
const std::string& target_of(int device);

// The target for what the GPU reports.
std::string target_for(const Gpu& gpu);

// GEMMSMITH_ARCH, or "" when it is unset. Throws Error unless it has a target's form. Needs no driver.
std::string target_override();

// Whether the text has the form of "sm_89", "sm_90a" or "sm_100f".
bool is_target(std::string_view text);

// Makes the device's primary context current until the end of the scope. What is loaded there outlives any green
// context, and serves them all.
class PrimaryScope {
public:
    explicit PrimaryScope(int device);
    ~PrimaryScope();
    PrimaryScope(const PrimaryScope&) = delete;
    PrimaryScope& operator=(const PrimaryScope&) = delete;

private:
    bool pushed_ = false;
};

// The SMs of a green context.
struct Partition {
    int sms = 0;
    int coscheduled_sms = 0;  // that are sure to share a GPC, or 0 where the driver does not say

    auto operator<=>(const Partition&) const = default;
};

// Lets this thread queue work on the stream until the end of the scope. A green context of the device stays current,
// since the null stream then means its own. Otherwise the primary context is made current.
// Throws Error if the stream belongs to any other context, where our kernels are not loaded.
class DeviceScope {
public:
    explicit DeviceScope(int device, void* stream = nullptr);

    [[nodiscard]] int device() const { return device_; }
    [[nodiscard]] void* stream() const { return stream_; }
    // Empty when the stream has the whole GPU.
    [[nodiscard]] const std::optional<Partition>& partition() const { return partition_; }
    [[nodiscard]] int sms() const { return partition_ ? partition_->sms : describe(device_).sms; }

private:
    int device_;
    void* stream_;
    std::optional<Partition> partition_;
    std::optional<PrimaryScope> primary_;
};

}  // namespace gemmsmith::cuda
