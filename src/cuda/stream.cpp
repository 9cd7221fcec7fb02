#include "cuda/stream.h"

#include "cuda/driver.h"

namespace gemmsmith::cuda {

bool is_capturing(void* stream) {
    int status = api::kCaptureStatusNone;
    check(driver().cuStreamIsCapturing(stream, &status), "tell whether stream ", stream, " is being captured");
    return status != api::kCaptureStatusNone;
}

void clear(void* memory, std::size_t bytes, void* stream) {
    check(driver().cuMemsetD8Async(reinterpret_cast<api::DevicePointer>(memory), 0, bytes, stream), "clear ", bytes,
          " bytes at ", memory);
}

void copy_to_host(void* to, const void* from, std::size_t bytes, void* stream) {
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
