// The table of GPU backends.
#pragma once

#include <array>

#include "backends/portable/backend.h"
#include "backends/sm100/backend.h"
#include "backends/sm90/backend.h"
#include "launch/certificate.h"

namespace gemmsmith::dispatch {

// In order of preference. A new backend is a folder in src/backends/, one in kernels/, and a row here.
inline const std::array kBackends = {
    &sm90::kBackend,
    &sm100::kBackend,
    &portable::kBackend,
};

// The sm100 backend serves a real GPU only once it has been certified there. Planning for a named one needs no GPU.
inline bool may_serve(const Backend* backend, Device device) {
    return backend != &sm100::kBackend || device.kind == Device::Kind::kCpu || launch::may_use_tcgen05(device.ordinal);
}

// The first backend that runs on the GPU and supports the problem. Only a GEMM with a fusion can have none.
template <typename Problem>
const Backend* backend_for(const Problem& problem, const cuda::InstructionSet& instructions) {
    for (const Backend* backend : kBackends) {
        if (backend->runs_on(instructions) && backend->supports(problem) && may_serve(backend, problem.device)) {
            return backend;
        }
    }
    return nullptr;
}

}  // namespace gemmsmith::dispatch
