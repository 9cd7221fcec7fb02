// Every call needs the DeviceScope of the stream's device.
#pragma once

#include <cstddef>

#include "cuda/driver.h"

namespace gemmsmith::cuda {

// Whether work queued on the stream goes into a graph, and so does not run yet.
inline bool is_capturing(void* stream) {
    int status = api::kCaptureStatusNone;
    check(driver().cuStreamIsCapturing(stream, &status), "tell whether stream ", stream, " is being captured");
    return status != api::kCaptureStatusNone;
}

// Queues the zeroing of device memory.
inline void clear(void* memory, std::size_t bytes, void* stream) {
    check(driver().cuMemsetD8Async(reinterpret_cast<api::DevicePointer>(memory), 0, bytes, stream), "clear ", bytes,
          " bytes at ", memory);
}

// Waits for the stream's earlier work and for the copy. Throws Error during capture, and leaves the capture valid.
inline void copy_to_host(void* to, const void* from, std::size_t bytes, void* stream) {
    if (bytes == 0) {
        return;
    }
    if (is_capturing(stream)) {
        fail(ErrorKind::kInvalidArgument, "GPU memory cannot be read while stream ", stream,
             " is being captured into a graph. Make this call outside the capture.");
    }
    const RelaxedCapture relaxed;  // another thread may be capturing
    check(driver().cuMemcpyDtoHAsync(to, reinterpret_cast<api::DevicePointer>(from), bytes, stream), "copy ", bytes,
          " bytes from ", from, " to the host");
    check(driver().cuStreamSynchronize(stream), "finish the work on stream ", stream);
}

}  // namespace gemmsmith::cuda
