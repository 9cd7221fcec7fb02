#include "cuda/backend.h"

#include <algorithm>
#include <climits>

#include "core/error.h"
#include "core/os/environment.h"
#include "cuda/device.h"
#include "cuda/per_device.h"

namespace gemmsmith::cuda {
namespace {

constinit Lazy<Backend> requested;
constinit PerDevice<Backend> backends;

Backend read_request() {
    const std::string name = environment_text("GEMMSMITH_BACKEND");
    if (name.empty() || name == "portable") {
        return {.portable = !name.empty(), .instructions = INT_MAX};
    }
    for (const int instructions : {80, 89}) {
        if (const Backend backend{.portable = true, .instructions = instructions}; backend.name() == name) {
            return backend;
        }
    }
    fail(ErrorKind::kInvalidArgument, "GEMMSMITH_BACKEND is '", name,
         "', which is not a backend. Set it to portable, portable-sm80 or portable-sm89, or unset it.");
}

}  // namespace

std::string Backend::name() const {
    return portable ? concat("portable-sm", instructions) : "sm90";
}

int capability_of(std::string_view target) {
    if (!is_target(target)) {
        fail(ErrorKind::kInvalidArgument, "'", target, "' is not a compiler target. Use one such as sm_90a.");
    }
    return std::stoi(std::string(target.substr(3)));
}

Backend backend_for(std::string_view target) {
    const Backend& request = requested.get(read_request);
    return {.portable = request.portable || target != "sm_90a",
            .instructions = std::min(request.instructions, capability_of(target))};
}

const Backend& backend_of(int device) {
    return backends.get(device, [&] { return backend_for(target_of(device)); });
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
