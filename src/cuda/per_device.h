#pragma once

#include <array>

#include "core/os/fork_safe.h"

namespace gemmsmith::cuda {

constexpr int kMaxDevices = 64;

// Throws Error unless the driver works in this process and has that GPU.
void require_device(int device);

// A value for each GPU, made on first use. Finding it again takes no lock.
template <typename T>
class PerDevice {
public:
    template <typename Make>
    T& get(int device, const Make& make) {
        require_device(device);
        return values_[device].get(make);
    }

private:
    std::array<Lazy<T>, kMaxDevices> values_;
};

}  // namespace gemmsmith::cuda
