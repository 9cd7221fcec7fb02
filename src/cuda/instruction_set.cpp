#include "cuda/instruction_set.h"

#include <algorithm>
#include <climits>

#include "core/error.h"
#include "core/os/environment.h"
#include "cuda/device.h"
#include "cuda/per_device.h"

namespace gemmsmith::cuda {
namespace {

constinit Lazy<InstructionSet> allowed;
constinit PerDevice<InstructionSet> device_sets;

InstructionSet read_allowed() {
    const std::string name = environment_text("GEMMSMITH_BACKEND");
    if (name.empty() || name == "sm100") {
        return {.generation = INT_MAX, .has_wgmma = true, .has_tcgen05 = true};
    }
    if (name == "portable") {
        return {.generation = INT_MAX};
    }
    for (const int generation : {80, 89}) {
        if (name == concat("portable-sm", generation)) {
            return {.generation = generation};
        }
    }
    fail(ErrorKind::kInvalidArgument, "GEMMSMITH_BACKEND is '", name,
         "', which is not a backend. Set it to sm100, portable, portable-sm80 or portable-sm89, or unset it.");
}

}  // namespace

int capability_of(std::string_view target) {
    if (!is_target(target)) {
        fail(ErrorKind::kInvalidArgument, "'", target, "' is not a compiler target. Use one such as sm_90a.");
    }
    return std::stoi(std::string(target.substr(3)));
}

InstructionSet instruction_set_for(std::string_view target) {
    const InstructionSet& limit = allowed.get(read_allowed);
    return {.generation = std::min(limit.generation, capability_of(target)),
            .has_wgmma = limit.has_wgmma && target == "sm_90a",
            .has_tcgen05 = limit.has_tcgen05 && (target == "sm_100a" || target == "sm_103a")};
}

const InstructionSet& instruction_set_of(int device) {
    return device_sets.get(device, [&] { return instruction_set_for(target_of(device)); });
}

int first_release_for(std::string_view target) {
    const int capability = capability_of(target);
    if (capability == 110) {
        return 13000;
    }
    if (capability == 103 || capability > 120 || target.ends_with('f')) {
        return 12090;
    }
    return capability >= 100 ? 12080 : 12000;
}

}  // namespace gemmsmith::cuda
