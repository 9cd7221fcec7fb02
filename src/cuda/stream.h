// Every call needs the DeviceScope of the stream's device.
#pragma once

#include <cstddef>

namespace gemmsmith::cuda {

// Whether work queued on the stream goes into a graph, and so does not run yet.
bool is_capturing(void* stream);

// Queues the zeroing of device memory.
void clear(void* memory, std::size_t bytes, void* stream);

// Waits for the stream's earlier work and for the copy. Throws Error during capture, and leaves the capture valid.
void copy_to_host(void* to, const void* from, std::size_t bytes, void* stream);

}  // namespace gemmsmith::cuda
