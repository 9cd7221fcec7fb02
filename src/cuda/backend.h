// Which family of kernels serves a compiler target. GEMMSMITH_BACKEND, read once, can choose the portable one on Hopper
// too, and can hold it to an older generation's instructions.
#pragma once

#include <string>
#include <string_view>

namespace gemmsmith::cuda {

constexpr int kOldestCapability = 80;

struct Backend {
    bool portable = false;  // no wgmma, copy engine or clusters
    int instructions = 0;   // the newest generation whose instructions may be used: kInstructionSet in device code

    [[nodiscard]] bool has_dependent_launch() const { return instructions >= 90; }
    [[nodiscard]] std::string name() const;  // "sm90", or such as "portable-sm89"
};

// 90 for "sm_90a". Throws Error unless the text has a target's form.
int capability_of(std::string_view target);

Backend backend_for(std::string_view target);

// That of the device's target. Takes no lock after the first call.
const Backend& backend_of(int device);

// The oldest release of CUDA that knows the target, as the driver counts: 12080 for 12.8.
int first_release_for(std::string_view target);

}  // namespace gemmsmith::cuda
