// Blackwell's own kernels have only been simulated. So a GPU uses them once `gemmsmith selftest` has run them there,
// found them right and faster than the portable ones, and recorded that in the kernel cache.
//
// A certificate holds for one model of GPU, driver, NVRTC and build of the library. Every function here is only for a
// device whose instruction set has tcgen05.
#pragma once

#include <optional>
#include <string>

namespace gemmsmith::launch {

struct Certificate {
    bool passed = false;
    std::string finding;  // one line that completes "gemmsmith selftest found that"
};

// What names the device's certificate. Devices that share one have the same.
std::string certificate_name(int device);

// From the first cache folder that has it.
std::optional<Certificate> read_certificate(int device);

// Returns false if no folder could be written.
bool write_certificate(int device, const Certificate& certificate);

// Why the device must run the portable kernels, or "". GEMMSMITH_BACKEND=sm100 does without a certificate.
std::string obstacle_to_tcgen05(int device);

// Decided once, so that a process never changes its kernels, and with them its bits. An obstacle is printed then.
bool may_use_tcgen05(int device);

}  // namespace gemmsmith::launch
