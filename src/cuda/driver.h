// The NVIDIA driver, opened on first use.
#pragma once

#include <string>

#include "core/error.h"
#include "core/os/shared_library.h"
#include "cuda/driver_api.h"

namespace gemmsmith::cuda {

// The newest CUDA version that the driver supports, such as 12080 for 12.8, or 0 when there is no driver.
// It does not initialise CUDA, so the process may still fork.
int driver_version();

// For `doctor`. It initialises CUDA if it can.
LibraryReport driver_report();

// The initialised driver. Throws Error, with the report's problem and fix, when no GPU can be used.
const api::Functions& driver();

// Such as "CUDA_ERROR_INVALID_VALUE (invalid argument)".
std::string error_text(api::Result result);

// `action` completes "could not ...". Its text is built only on failure.
template <typename... Parts>
void check(api::Result result, const Parts&... action) {
    if (result != api::kSuccess) [[unlikely]] {
        const ErrorKind kind = result == api::kOutOfMemory ? ErrorKind::kOutOfMemory : ErrorKind::kInternal;
        fail(kind, "the CUDA driver could not ", action..., ": ", error_text(result));
    }
}

// Lets this thread load and allocate until the end of the scope, while it or another thread captures a graph.
class RelaxedCapture {
public:
    RelaxedCapture() : driver_(driver()) { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }
    ~RelaxedCapture() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }
    RelaxedCapture(const RelaxedCapture&) = delete;
    RelaxedCapture& operator=(const RelaxedCapture&) = delete;

private:
    const api::Functions& driver_;
    int mode_ = api::kCaptureModeRelaxed;
};

}  // namespace gemmsmith::cuda
