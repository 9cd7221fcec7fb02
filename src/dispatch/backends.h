// The table of GPU backends.
#pragma once

#include <array>

#include "backends/portable/backend.h"
#include "backends/sm90/backend.h"

namespace gemmsmith::dispatch {

// In order of preference. A new backend is a folder in src/backends/, one in kernels/, and a row here.
inline const std::array kBackends = {
    &sm90::kBackend,
    &portable::kBackend,
};

// The first backend that runs on the GPU and supports the problem. Only a GEMM with a fusion can have none.
template <typename Problem>
const Backend* backend_for(const Problem& problem, const cuda::InstructionSet& instructions) {
    for (const Backend* backend : kBackends) {
        if (backend->runs_on(instructions) && backend->supports(problem)) {
            return backend;
        }
    }
    return nullptr;
}

}  // namespace gemmsmith::dispatch
