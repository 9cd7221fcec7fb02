// The instructions that kernels may use on a compiler target. GEMMSMITH_BACKEND, read once, can rule out Hopper's and
// Blackwell's own, and can hold a GPU to an older generation's.
#pragma once

#include <string_view>

namespace gemmsmith::cuda {

constexpr int kOldestCapability = 80;

struct InstructionSet {
    int generation = 0;        // such as 89: kInstructionSet in device code
    bool has_wgmma = false;    // sm_90a
    bool has_tcgen05 = false;  // sm_100a and sm_103a

    [[nodiscard]] bool uses_tma_and_clusters() const { return has_wgmma || has_tcgen05; }
    [[nodiscard]] bool has_pdl() const { return generation >= 90; }
};

// 90 for "sm_90a". Throws Error unless the text has a target's form.
int capability_of(std::string_view target);

InstructionSet instruction_set_for(std::string_view target);

// That of the device's target. Takes no lock after the first call.
const InstructionSet& instruction_set_of(int device);

// The oldest release of CUDA that knows the target, as the driver counts: 12080 for 12.8.
int first_release_for(std::string_view target);

}  // namespace gemmsmith::cuda
