#pragma once

#include <cstddef>

namespace gemmsmith::cuda {

// Queues the zeroing of device memory, on any GPU and with no kernel of ours. It needs the device's DeviceScope.
void clear(void* memory, std::size_t bytes, void* stream);

}  // namespace gemmsmith::cuda
